"""Random programs, of which an interpreter knows whether they can finish."""

from collections import Counter

import pytest
import soundness
from support.harness import only_in_full

from safelaunch.judge import rule


def test_no_program_that_can_finish_is_ended_and_every_other_is_explained():
    results = list(map(soundness.simulate, range(600)))
    assert {seed: fault for seed, (_, fault) in enumerate(results) if fault} == {}
    ways = Counter(how for how, _ in results)
    assert min(ways[how] for how in ("finished", "proven", "left")) >= 5, ways


def test_it_catches_a_rule_that_ends_a_cycle_of_waits(monkeypatch):
    def any_cycle(job):
        return rule.EndReason.CLASH if all(rank.waits for rank in job.live) else None

    monkeypatch.setattr(rule, "contradiction", any_cycle)
    assert any("HEALTHY JOB ENDED" in soundness.simulate(seed)[1] for seed in range(50))


@pytest.mark.torch
@pytest.mark.parametrize("seed", [0, *map(only_in_full, range(1, 6))])
def test_real_ranks_go_as_far_as_the_interpreter_says(seed):
    assert soundness.run(seed)[1] == ""
