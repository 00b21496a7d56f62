"""The ranks that do alike, and the few that are inspected for them all."""

from __future__ import annotations

from ..base.iterables import grouped
from ..model import IDLE, WAITING, Evidence, Inquiry, Rank, Verdict, by_condition
from .mismatch import oldest_call, path_of

_MOST_SIDES = 4


def of(verdict: Verdict, evidence: Evidence) -> list[list[Rank]]:
    """Of the ranks that stand still. The culprits come first, and then the largest."""
    culprits = set(verdict.culprits)
    members = awaited_members(evidence)
    path = by_condition(lambda rank: hash(tuple(frame[:2] for frame in path_of(rank))))

    def side_of(rank: Rank) -> object:
        call = oldest_call(rank)
        return (
            rank.number in culprits,
            rank.number in members,
            path(rank),
            call and call[3:5],
            rank.record.making,
        )

    sides = grouped(evidence.having(WAITING, IDLE), side_of)
    return sorted(sides.values(), key=lambda side: (side[0].number not in culprits, -len(side)))


def awaited_members(evidence: Evidence) -> set[int]:
    """Of the groups that some rank is making."""
    groups = {rank.record.making for rank in evidence.waiting}
    return {number for group in groups if group for number in group.members()}


def inquiry_for(verdict: Verdict, evidence: Evidence, ending: bool = False) -> Inquiry:
    """One rank stands for each side."""
    inspected = tuple(side[0].number for side in of(verdict, evidence)[:_MOST_SIDES])
    return Inquiry(inspected, ending or verdict.proven or verdict.is_a_cycle, ending)
