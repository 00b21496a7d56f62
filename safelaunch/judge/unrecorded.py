"""With no Flight Recorder, only the groups' counters show that a spinning rank on NCCL waits."""

from __future__ import annotations

from collections import defaultdict

from ..model import Evidence, Rank, torch_calls
from ..model.states import SPINNING, WAITING


def with_unrecorded_waits(evidence: Evidence) -> Evidence:
    """Such a rank has issued more calls than a peer, or as many as one that is blocked in one."""
    if not any(map(_may_wait_unseen, evidence.ranks)):
        return evidence
    counts: dict[object, set[int]] = defaultdict(set)
    blocked: dict[object, set[int]] = defaultdict(set)  # the counts of those in a collective
    for rank in evidence.ranks:
        inside = rank.condition.inside
        for key, count in _counts_of(rank).items():
            counts[key].add(count)
            if inside and inside not in torch_calls.POINT_TO_POINT:
                blocked[key].add(count)

    def settle(rank: Rank) -> Rank:
        own = _counts_of(rank).items() if _may_wait_unseen(rank) else ()
        is_ahead = any(count > min(counts[key]) for key, count in own)
        is_level = all(count == max(counts[key]) for key, count in own)
        if not is_ahead and not (is_level and any(count in blocked[key] for key, count in own)):
            return rank
        condition = rank.condition._replace(state=WAITING, inside=torch_calls.LATER_CALL)
        return rank._replace(condition=condition, active=rank.progressed)

    return evidence._replace(ranks=tuple(map(settle, evidence.ranks)))


def _counts_of(rank: Rank) -> dict[object, int]:
    return {(g.name, g.runs): g.calls for g in rank.record.groups if g.calls is not None}


def _may_wait_unseen(rank: Rank) -> bool:
    return rank.state == SPINNING and rank.condition.uses_nccl and not rank.record.is_whole
