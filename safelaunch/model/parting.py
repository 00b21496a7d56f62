"""Where two groups of ranks stopped making the same calls. explain/find_parting.py works it out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from .frames import Stack
from .inspection import CallSite, Inspection


class PartingKind(str, Enum):
    """How the first side differs from the second."""

    GOES_ON = "goes on"  # in a loop that the other has left
    MAKES_EXTRA = "extra"  # a call that the other has never made
    WAS_SKIPPED = "skipped"  # The other has left out a call that both made before.
    SAME_LINE = "same line"
    UNKNOWN = "unknown"


class PartedSide(NamedTuple):
    """Ranks that wait at the same place, from the parting on."""

    ranks: tuple[int, ...]
    site: CallSite  # their first call after the parting
    inspection: Inspection = Inspection()  # of the first rank in `inspected`
    stack: Stack = ()  # where they stand, which may be far beyond that call
    counts: tuple[int, int] = (0, 0)  # of calls from that site: their own, and the other side's
    inspected: tuple[int, ...] = ()  # the ranks whose values were read
    values: Mapping[str, str] = {}  # those that are the same on all of these
    is_on_own_branch: bool = False  # That call is in a branch that the other side has never run.


class Parting(NamedTuple):
    first: PartedSide
    second: PartedSide
    shared: Sequence[CallSite] | None  # the calls that both have made; None if there is no record
    way: PartingKind = PartingKind.UNKNOWN
    is_whole: bool = True  # The counts go back to the start of the job.
    loop: Stack = ()  # the heading of the loop that the second side has left, if there is one

    @property
    def turned(self) -> Parting:
        """The same parting with its sides swapped."""
        return self._replace(first=self.second, second=self.first)

    def was_made(self, side: PartedSide) -> bool:
        """Return whether both sides have made this side's next call before."""
        return side.site in (self.shared or ())
