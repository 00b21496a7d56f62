"""The ranks that do alike, and the few that are inspected for them all."""

from __future__ import annotations

from ..model import IDLE, WAITING, Evidence, Inquiry, Rank, Verdict
from . import mismatch

_MOST_SIDES = 4


def of(verdict: Verdict, evidence: Evidence) -> list[list[Rank]]:
    """Of the ranks that stand still. The culprits come first, and then the largest."""
    sides: dict[object, list[Rank]] = {}
    paths: dict[int, int] = {}  # by condition, since thousands of ranks share one
    culprits, members = set(verdict.culprits), awaited_members(evidence)
    for rank in evidence.having(WAITING, IDLE):
        if id(rank.condition) not in paths:
            paths[id(rank.condition)] = hash(tuple(f[:2] for f in mismatch.path_of(rank)))
        call = mismatch.oldest_call(rank)
        making = rank.record.making, rank.number in members
        key = rank.number in culprits, paths[id(rank.condition)], call and call[3:5], making
        sides.setdefault(key, []).append(rank)
    return sorted(sides.values(), key=lambda side: (side[0].number not in culprits, -len(side)))


def awaited_members(evidence: Evidence) -> set[int]:
    """Of the groups that some rank is making."""
    groups = {rank.record.making for rank in evidence.having(WAITING)}
    return {number for group in groups if group for number in group.members()}


def inquiry_for(verdict: Verdict, evidence: Evidence, ending: bool = False) -> Inquiry:
    """Two of each side, so that what differs between any two ranks can be left out."""
    pairs = ((side[0], side[-1]) for side in of(verdict, evidence)[:_MOST_SIDES])
    inspected = tuple(rank.number for pair in pairs for rank in pair)
    return Inquiry(inspected, ending or verdict.proven or verdict.is_a_cycle, ending)
