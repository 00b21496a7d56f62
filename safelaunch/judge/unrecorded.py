"""With no Flight Recorder, only the groups' counters show that a spinning rank on NCCL waits."""

from __future__ import annotations

from collections import defaultdict

from ..model import Evidence, Rank
from ..model.states import SPINNING, WAITING
from ..model.torch_calls import LATER_CALL, POINT_TO_POINT


def with_unrecorded_waits(evidence: Evidence) -> Evidence:
    """Such a rank has issued more calls than a peer, or as many as one that is blocked in one."""
    if not any(map(_may_wait_unseen, evidence.ranks)):
        return evidence
    counts = defaultdict(set)
    blocked = defaultdict(set)  # the counts of those in a collective
    for rank in evidence.ranks:
        inside = rank.inside
        for key, count in _counts_of(rank).items():
            counts[key].add(count)
            if inside and inside not in POINT_TO_POINT:
                blocked[key].add(count)

    def settle(rank: Rank) -> Rank:
        own = _counts_of(rank).items() if _may_wait_unseen(rank) else ()
        is_ahead = any(count > min(counts[key]) for key, count in own)
        is_level = all(count == max(counts[key]) for key, count in own)
        if not is_ahead and not (is_level and any(count in blocked[key] for key, count in own)):
            return rank
        return rank.with_condition(state=WAITING, inside=LATER_CALL)._replace(
            last_alive_at=rank.last_working_at
        )

    return evidence._replace(ranks=tuple(map(settle, evidence.ranks)))


def _counts_of(rank: Rank) -> dict[object, int]:
    return {(g.name, g.runs): g.calls for g in rank.record.groups if g.calls is not None}


def _may_wait_unseen(rank: Rank) -> bool:
    return rank.state == SPINNING and rank.condition.uses_nccl and not rank.record.is_whole
