"""Each entry of advice.toml, on its own examples and counterexamples."""

import functools
import string

import gpu_lab
import pytest
import recordings
from gpu.run import CASES as GPU_CASES
from scoring import CASES, name_of

from safelaunch.explain import facts
from safelaunch.explain.facts import UNKNOWN, CommandFacts
from safelaunch.report import advice

LOADERS = {name_of(case): functools.partial(recordings.load, case) for case in CASES}
LOADERS |= {case.name: functools.partial(gpu_lab.load, case) for case in GPU_CASES}


@functools.cache
def recorded(name):
    _, verdict, evidence = recordings.decisions(LOADERS[name]())[-1]
    return facts.collect(verdict, evidence, CommandFacts())


def chosen(example):
    found = recorded(example) if isinstance(example, str) else {**UNKNOWN, **example}
    assert found.keys() == UNKNOWN.keys()
    return [entry.name for entry in advice.chosen(found)]


@pytest.mark.parametrize("entry", advice.RULES, ids=lambda entry: entry.name)
def test_an_entry_is_given_for_its_examples_and_not_for_its_counterexamples(entry):
    table = advice.PAGE[entry.name]
    assert table["examples"] and set(table) <= {*entry._fields, "examples", "counterexamples"}
    for example in table["examples"]:
        assert entry.name in chosen(example)
    for counterexample in table.get("counterexamples", ()):
        assert entry.name not in chosen(counterexample)
    texts = " ".join((entry.likely, entry.fix, entry.note, *entry.to_copy))
    quoted = {name for _, name, _, _ in string.Formatter().parse(texts) if name}
    assert quoted | set(entry.when) <= UNKNOWN.keys()


def test_a_verb_agrees_with_its_ranks():
    def likely(odd):
        facts = dict(UNKNOWN, way="goes on", loop="batches", steps="unequal", odd=odd, more="fewer")
        return advice.advise(facts)[0].text

    assert likely("rank 1").startswith("rank 1 has fewer")
    assert likely("ranks 0, 2").startswith("ranks 0, 2 have fewer")
