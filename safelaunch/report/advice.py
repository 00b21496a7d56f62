"""Choose the advice for a report: what probably happened, and what to do about it.

The rules are data, in advice.toml. Each is matched against the facts, a flat table that
explain/facts.py makes from the verdict.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from ..base import wire, words
from ..base.toml import tomllib
from ..base.types import Json
from ..explain.facts import Facts


class AdviceLine(NamedTuple):
    """One labelled paragraph at the foot of a report."""

    label: str  # such as "likely", "fix" or "note"; empty to continue the paragraph before
    text: str
    to_copy: tuple[str, ...] = ()  # lines for the user to copy, which are never wrapped


class AdviceRule(NamedTuple):
    """One entry of advice.toml. The top of that file explains the fields."""

    name: str
    when: Json
    adds: bool = False
    likely: str = ""
    fix: str = ""
    to_copy: tuple[str, ...] = ()
    note: str = ""

    def fits(self, facts: Facts) -> bool:
        """Return whether every condition in `when` holds."""
        return all(_matches(facts[name], wanted) for name, wanted in self.when.items())


PAGE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
RULES = [wire.decode(AdviceRule, {"name": name, **table}) for name, table in PAGE.items()]


def _matches(fact: object, wanted: bool | str) -> bool:
    """Test one fact: a bool asks whether the fact is present, and a string is a regex to find."""
    if isinstance(wanted, bool):
        return bool(fact) is wanted
    return bool(re.search(wanted, str(fact), re.M))


def chosen(facts: Facts) -> list[AdviceRule]:
    """Return the first ordinary rule that fits, followed by every fitting rule that has `adds`."""
    fitting = [rule for rule in RULES if rule.fits(facts)]
    ordinary = [rule for rule in fitting if not rule.adds]
    additions = [rule for rule in fitting if rule.adds]
    return ordinary[:1] + additions


def advise(facts: Facts) -> tuple[AdviceLine, ...]:
    """Return the advice of the chosen rules, with the facts filled into their texts."""

    def filled(text: str) -> str:
        return words.fill(text, facts)

    lines = []
    for rule in chosen(facts):
        lines += [
            AdviceLine("likely", filled(rule.likely)),
            AdviceLine("fix", filled(rule.fix), tuple(map(filled, rule.to_copy))),
            AdviceLine("note", filled(rule.note)),
        ]
    return tuple(line for line in lines if line.text)
