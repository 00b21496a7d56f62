"""What probably happened, and what to do: the entries of advice.toml that fit the facts."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from ..base import wire, words
from ..base.toml import tomllib
from ..base.types import Json
from ..explain.facts import Facts


class AdviceLine(NamedTuple):
    label: str
    text: str
    to_copy: tuple[str, ...] = ()  # These are never wrapped.


class AdviceRule(NamedTuple):
    """advice.toml explains these."""

    name: str
    when: Json
    adds: bool = False
    likely: str = ""
    fix: str = ""
    to_copy: tuple[str, ...] = ()
    note: str = ""

    def fits(self, facts: Facts) -> bool:
        return all(_fits(facts[name], wanted) for name, wanted in self.when.items())


PAGE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
RULES = [wire.decode(AdviceRule, {"name": name, **table}) for name, table in PAGE.items()]


def _fits(fact: object, wanted: bool | str) -> bool:
    if isinstance(wanted, bool):
        return bool(fact) is wanted
    return bool(re.search(wanted, str(fact), re.M))


def chosen(facts: Facts) -> list[AdviceRule]:
    fitting = [entry for entry in RULES if entry.fits(facts)]
    main = [entry for entry in fitting if not entry.adds]
    return main[:1] + [entry for entry in fitting if entry.adds]


def advise(facts: Facts) -> tuple[AdviceLine, ...]:
    def filled(text: str) -> str:
        return words.fill(text, facts)

    lines = []
    for entry in chosen(facts):
        fix = AdviceLine("fix", filled(entry.fix), tuple(map(filled, entry.to_copy)))
        lines += [
            AdviceLine("likely", filled(entry.likely)),
            fix,
            AdviceLine("note", filled(entry.note)),
        ]
    return tuple(line for line in lines if line.text)
