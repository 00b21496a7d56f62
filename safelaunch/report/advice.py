"""What probably happened, and what to do: the entries of advice.toml that fit the facts."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from ..base import wire, words
from ..base.toml import tomllib
from ..base.types import Json, Texts
from ..explain.facts import Facts


class Line(NamedTuple):
    label: str
    text: str
    to_copy: Texts = ()  # These are never wrapped.


class Entry(NamedTuple):
    """advice.toml explains these."""

    name: str
    when: Json
    adds: bool = False
    likely: str = ""
    fix: str = ""
    to_copy: Texts = ()
    note: str = ""

    def fits(self, facts: Facts) -> bool:
        return all(_fits(facts[name], wanted) for name, wanted in self.when.items())


PAGE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
ENTRIES = [wire.decode(Entry, {"name": name, **table}) for name, table in PAGE.items()]


def _fits(fact: object, wanted: bool | str) -> bool:
    if isinstance(wanted, bool):
        return bool(fact) is wanted
    return bool(re.search(wanted, str(fact), re.M))


def chosen(facts: Facts) -> list[Entry]:
    fitting = [entry for entry in ENTRIES if entry.fits(facts)]
    main = [entry for entry in fitting if not entry.adds]
    return main[:1] + [entry for entry in fitting if entry.adds]


def advise(facts: Facts) -> tuple[Line, ...]:
    def filled(text: str) -> str:
        return words.fill(text, facts)

    lines = []
    for entry in chosen(facts):
        fix = Line("fix", filled(entry.fix), tuple(map(filled, entry.to_copy)))
        lines += [Line("likely", filled(entry.likely)), fix, Line("note", filled(entry.note))]
    return tuple(line for line in lines if line.text)
