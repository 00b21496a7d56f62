"""Records for a parting: the point at which two sets of ranks stopped making the same collectives.

Ranks that are out of step often hang well after the call at which they diverged, so a report points
at the parting. Each of the two sets is a "side". explain/find_parting.py finds the parting from the
ranks' past calls, and explain/parting_kinds.py classifies it.

An inspection is the detailed reading of a rank (its variables, threads and past calls) that is made
only for a report.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from .frames import Stack
from .inspection import CallSite, Inspection


class PartingKind(str, Enum):
    """How the first side of a parting differs from the second."""

    GOES_ON = "goes on"  # The first is still in a loop that the second has left.
    MAKES_EXTRA = "extra"  # The first makes a call that the second has never made.
    WAS_SKIPPED = "skipped"  # The second has left out a call that both made before.
    SAME_LINE = "same line"  # Both make their calls from the same line.
    UNKNOWN = "unknown"


class PartedSide(NamedTuple):
    """One side of a parting: ranks that wait at the same place."""

    ranks: tuple[int, ...]
    site: CallSite  # their first call after the parting
    inspection: Inspection = Inspection()  # of the first rank in `inspected`
    stack: Stack = ()  # where they are now, which may be far beyond that call
    # How many calls have been made from `site`: by this side, and by the other side.
    counts: tuple[int, int] = (0, 0)
    inspected: tuple[int, ...] = ()  # the ranks whose variables were read
    values: Mapping[str, str] = {}  # the variables that are equal on all of those ranks, by name
    is_on_own_branch: bool = False  # `site` is in a branch that the other side has never run.


class Parting(NamedTuple):
    """Two sides, the calls that they had in common, and the way in which they diverged."""

    first: PartedSide
    second: PartedSide
    shared: Sequence[CallSite] | None  # the calls that both made before; None if there is no record
    way: PartingKind = PartingKind.UNKNOWN
    is_whole: bool = True  # The sides' counts go back to the start of the job.
    loop: Stack = ()  # the heading of the loop that the second side has left, if there is one

    @property
    def with_sides_swapped(self) -> Parting:
        """Return a copy with the two sides exchanged, and all other fields unchanged.

        The tests in explain/ ask about the first side, so this lets them ask about the second.
        """
        return self._replace(first=self.second, second=self.first)

    def was_made(self, side: PartedSide) -> bool:
        """Return whether both sides have made this side's next call before.

        This helps to tell a usual call that the other side has skipped from an extra one that only
        this side makes.
        """
        return side.site in (self.shared or ())
