"""The ranks that do alike, grouped into the sides of a stall."""

from __future__ import annotations

from ..base.iterables import grouped
from ..model import IDLE, WAITING, Evidence, Rank, Verdict, cached_by_condition
from .mismatch import path_of


def of(verdict: Verdict, evidence: Evidence) -> list[list[Rank]]:
    """Of the ranks that stand still. The culprits come first, and then the largest."""
    culprits = set(verdict.culprits)
    members = awaited_members(evidence)
    path = cached_by_condition(lambda rank: hash(tuple(frame[:2] for frame in path_of(rank))))

    def side_of(rank: Rank) -> object:
        call = rank.oldest_call
        return (
            rank.number in culprits,
            rank.number in members,
            path(rank),
            call and (call.operation, call.size, call.sequence),
            rank.record.making,
        )

    sides = grouped(evidence.having(WAITING, IDLE), side_of)
    return sorted(sides.values(), key=lambda side: (side[0].number not in culprits, -len(side)))


def awaited_members(evidence: Evidence) -> set[int]:
    """Of the groups that some rank is making."""
    groups = {rank.record.making for rank in evidence.waiting}
    return {number for group in groups if group for number in group.members()}
