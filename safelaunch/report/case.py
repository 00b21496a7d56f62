"""What advice is given on, and the form that it takes."""

from __future__ import annotations

import shlex
from typing import NamedTuple

from ..model import Evidence, Rank, Verdict, torch_calls


class Advice(NamedTuple):
    likely: str = ""
    fix: str = ""
    to_copy: tuple[str, ...] = ()  # the lines that belong to the fix, which are never wrapped
    other_fix: str = ""
    note: str = ""

    def items(self) -> list[tuple[str, str, tuple[str, ...]]]:
        """The label, the text and the lines to copy, of each part that is present."""
        fixes = [("fix", self.fix, self.to_copy), ("fix", self.other_fix, ())]
        parts = [("likely", self.likely, ()), *fixes, ("note", self.note, ())]
        return [part for part in parts if part[1]]


class Case(NamedTuple):
    verdict: Verdict
    evidence: Evidence
    typed: tuple[str, ...] = ()  # the script and its arguments
    devices_words: tuple[str, ...] = ()
    is_warning: bool = False

    @property
    def culprit(self) -> Rank:
        return next(rank for rank in self.evidence.ranks if rank.number == self.verdict.culprits[0])

    @property
    def all_are_joining(self) -> bool:
        return all(rank.condition.inside == torch_calls.RENDEZVOUS for rank in self.evidence.live)

    def command(self, options: str = "") -> str:
        """The user's command, less the --devices that we read after the script."""
        typed, size = list(self.typed), len(self.devices_words)
        found = [n for n in range(len(typed)) if self.typed[n : n + size] == self.devices_words]
        for at in found[-1:]:
            del typed[at : at + size]
        return " ".join(filter(None, ("safelaunch", options, shlex.join(typed)))).replace("\n", " ")
