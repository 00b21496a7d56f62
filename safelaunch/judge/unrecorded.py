"""Infer which ranks wait for an NCCL collective when the Flight Recorder is unavailable.

On NCCL a collective returns at once, and the rank later spins in whichever call next needs the GPU.
That looks like computing. Without the Flight Recorder, only each process group's count of calls
shows that the rank is really waiting. judge/roles.py applies this to the merged evidence.
"""

from __future__ import annotations

from collections import defaultdict

from ..model import Evidence, Rank
from ..model.states import SPINNING, WAITING
from ..model.torch_calls import LATER_CALL, POINT_TO_POINT


def with_unrecorded_waits(evidence: Evidence) -> Evidence:
    """Return the evidence with spinning ranks marked as waiting, where the call counts show it.

    A rank waits if it has issued more calls on some group than another member. It also waits if it
    is behind in no group, and has issued as many calls as a member that is blocked in a collective.
    """
    if not any(map(_may_wait_unseen, evidence.ranks)):
        return evidence
    counts = defaultdict(set)  # for each group, the call counts of its members
    blocked = defaultdict(set)  # the same, for the members that are blocked in a collective
    for rank in evidence.ranks:
        inside = rank.inside
        for key, count in _counts_of(rank).items():
            counts[key].add(count)
            if inside and inside not in POINT_TO_POINT:
                blocked[key].add(count)

    def is_waiting(rank: Rank) -> bool:
        if not _may_wait_unseen(rank):
            return False
        own = _counts_of(rank).items()
        is_ahead = any(count > min(counts[key]) for key, count in own)
        is_never_behind = all(count == max(counts[key]) for key, count in own)
        return is_ahead or (is_never_behind and any(count in blocked[key] for key, count in own))

    def as_waiting(rank: Rank) -> Rank:
        # Spinning in a wait is no sign of life, so the rank was last alive when it last worked.
        waiting = rank.with_condition(state=WAITING, inside=LATER_CALL)
        return waiting._replace(last_alive_at=rank.last_working_at)

    ranks = tuple(as_waiting(rank) if is_waiting(rank) else rank for rank in evidence.ranks)
    return evidence._replace(ranks=ranks)


def _counts_of(rank: Rank) -> dict[object, int]:
    """Return how many calls a rank has issued on each of its groups, by name and members."""
    return {(g.name, g.runs): g.calls for g in rank.record.groups if g.calls is not None}


def _may_wait_unseen(rank: Rank) -> bool:
    """Return whether a rank spins on NCCL with no Flight Recorder to show a pending call."""
    return rank.state == SPINNING and rank.condition.uses_nccl and not rank.record.is_whole
