"""Group the ranks of a stalled job into sides: ranks that wait at one place, in the same call.

inquiries.py picks a few ranks of each side to inspect, and find_parting.py compares two sides.
"""

from __future__ import annotations

from ..base.iterables import grouped
from ..model import IDLE, WAITING, Evidence, Rank, Verdict, cached_by_condition
from .mismatch import stable_stack


def idle_sides(verdict: Verdict, evidence: Evidence) -> list[list[Rank]]:
    """Group the waiting and idle ranks into sides. Culprits come first, then the largest sides."""
    culprits = set(verdict.culprits)
    members = members_of_new_groups(evidence)
    stack_key = cached_by_condition(
        lambda rank: hash(tuple((frame.file, frame.line) for frame in stable_stack(rank)))
    )

    def side_of(rank: Rank) -> object:
        call = rank.oldest_call
        return (
            rank.number in culprits,
            rank.number in members,
            stack_key(rank),
            (call.operation, call.size, call.sequence) if call else None,
            rank.record.making,  # the process group that it is creating, if any
        )

    sides = grouped(evidence.having(WAITING, IDLE), side_of)
    return sorted(sides.values(), key=lambda side: (side[0].number not in culprits, -len(side)))


def members_of_new_groups(evidence: Evidence) -> set[int]:
    """Return the members of every process group that some waiting rank is creating."""
    groups = {rank.record.making for rank in evidence.waiting}
    return {number for group in groups if group for number in group.members()}
