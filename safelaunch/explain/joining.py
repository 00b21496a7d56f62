"""Why ranks do not come together: a rendezvous that lacks some, or on which they disagree."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from ..judge.inputs import meeting
from ..model import GONE, Detail, Evidence, Join, Phase, Rank, Verdict
from ..model.torch_calls import AGENT
from .blame import blame, blameless
from .collectives import ranks_left

_Joined = list[tuple[Rank, Join]]


def _joins(ranks: Sequence[Rank]) -> _Joined:
    return [(rank, rank.join) for rank in ranks if rank.join]


def _joining(evidence: Evidence) -> _Joined:
    return [(rank, join) for rank, join in _joins(evidence.waiting) if not join.done]


def _minority(joins: _Joined, value: Callable[[Rank, Join], object], usual: object) -> _Joined:
    counts = Counter(value(*pair) for pair in joins)
    if len(counts) == len(joins) > 2 and usual not in counts:
        return joins  # Each has a value of its own, so none is the usual one.
    common = max(counts, key=lambda item: (counts[item], item == usual), default=None)
    return [pair for pair in joins if value(*pair) != common]


def settings_differ(evidence: Evidence) -> Verdict | None:
    # A rank that has destroyed its group has not yet said how it will join the next.
    joins = _joins([rank for rank in evidence.live if rank.condition.phase is not Phase.LEFT_GROUP])
    if odd := _minority(joins, lambda _, join: join.debug == "DETAIL", False):
        detail = Detail.DEBUG_LEVEL
    elif not _joining(evidence):
        return None
    elif odd := _minority(joins, lambda _, join: join.world, len(evidence.ranks)):
        detail = Detail.WORLD_SIZE
    elif odd := _minority(
        joins, lambda _, j: meeting(j.endpoint), meeting(evidence.launch.endpoint)
    ):
        if any(join.is_cut_off for _, join in odd):
            return None
        detail = Detail.ENDPOINT
    else:
        claims = Counter(rank.number + join.offset for rank, join in joins)
        odd = [(r, j) for r, j in joins if j.offset and claims[r.number + j.offset] > 1]
        if not odd:
            return None
        detail = Detail.RANK_NUMBER
    return blame("settings-differ", [rank for rank, _ in odd], odd[0][1].stack, detail=detail)


def unreachable(evidence: Evidence) -> Verdict | None:
    joining = _joining(evidence)
    # Until rank 0 has opened the store, being refused is normal.
    is_open = any(rank.number + join.offset == 0 for rank, join in joining)
    cut = [(r, j) for r, j in joining if j.is_cut_off or (is_open and j.obstacle)]
    return blame("unreachable-master", [r for r, _ in cut], cut[0][1].stack) if cut else None


def missing(evidence: Evidence) -> Verdict | None:
    joining = _joining(evidence)
    if not joining:
        return None
    waiting = [rank for rank, _ in joining]
    join = joining[0][1]
    # A spare rank, which the group does not count on, may leave.
    if left := [r for r in evidence.having(GONE) if r.number < join.world or not join.world]:
        return ranks_left(left, waiting)
    if waiting[0].inside == AGENT:
        return blameless("missing-ranks", waiting, detail=Detail.WHOLE_NODES)
    present = {rank.number + its.offset for rank, its in _joins(evidence.ranks)}
    absent = [n for n in range(min(join.world, len(present) + 100_000)) if n not in present]
    return blameless("missing-ranks", waiting, join.stack, absent=tuple(absent)) if absent else None
