"""Rules about ranks that do not come together: the wrong number of them, or a stuck rendezvous."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from ..base import errors, timings
from ..base.addresses import clean, is_loopback
from ..model import Detail, Evidence, Join, Launch, Rank, Shape, Verdict, numbers
from ..model.states import GONE, WAITING, Phase
from . import stacks
from .blame import blame, blameless
from .collectives import ranks_left

_Joined = list[tuple[Rank, Join]]


def _joins(ranks: Sequence[Rank]) -> _Joined:
    return [(rank, rank.condition.join) for rank in ranks if rank.condition.join]


def _joining(evidence: Evidence) -> _Joined:
    return [(rank, join) for rank, join in _joins(evidence.having(WAITING)) if not join.done]


def _dials(rank: Rank) -> bool:
    opens_a_store = any("TCPStore(" in frame.text for frame in rank.condition.stack[:1])
    return rank.condition.inside == stacks.RENDEZVOUS or opens_a_store


def may_be_napping(evidence: Evidence) -> bool:
    """A rank that came before rank 0 listened may not have tried again yet.

    torch backs off: a nap lasts up to one and a half times the wait so far.
    """
    came = {rank.number: rank.progressed for rank in evidence.live if _dials(rank)}
    if 0 not in came:
        return False
    head_start = evidence.age(min(came.values())) - evidence.age(came[0])
    nap = min(2 * head_start, timings.LONGEST_BACK_OFF)
    return evidence.age(came[0]) < nap + timings.BACK_OFF_SLACK


def is_private(evidence: Evidence, join: Join) -> bool:
    """No rank on a machine that we do not watch can be on its way to this endpoint."""
    if join.endpoint.startswith(("file:///tmp/", "file:///var/tmp/", "file:///dev/shm/")):
        return True
    return join.endpoint == evidence.launch.endpoint or is_loopback(clean(join.endpoint)[0])


def cannot_meet(evidence: Evidence) -> Verdict | None:
    """Proof that the rendezvous will never be complete."""
    joining, known = _joining(evidence), set(numbers(evidence.ranks))
    if len(joining) < len(evidence.live) or len(known) < len(evidence.ranks):
        return None
    if evidence.may_be_mended or any(rank.condition.helped for rank, _ in joining):
        return None
    if any(rank.condition.inside == stacks.AGENT for rank, _ in joining):
        return None
    # Ranks of the script's own making may be followed by more, unless all have been seen.
    slots = evidence.launch.world or max(join.world for _, join in joining)
    if len(known) != slots or not all(is_private(evidence, join) for _, join in joining):
        return None
    return settings_differ(evidence) or missing(evidence)


def _minority(joins: _Joined, value: Callable[[Rank, Join], object], usual: object) -> _Joined:
    counts = Counter(value(*pair) for pair in joins)
    common = max(counts, key=lambda item: (counts[item], item == usual), default=None)
    return [pair for pair in joins if value(*pair) != common]


def _place(endpoint: str) -> object:
    """One host has many names, so only the port tells two rendezvous apart."""
    return clean(endpoint)[1] or endpoint


def settings_differ(evidence: Evidence) -> Verdict | None:
    # A rank that has destroyed its group has not yet said how it will join the next.
    joins = _joins([rank for rank in evidence.live if rank.condition.phase is not Phase.LEFT_GROUP])
    if odd := _minority(joins, lambda _, join: join.debug == "DETAIL", False):
        detail = Detail.DEBUG_LEVEL
    elif not _joining(evidence):
        return None
    elif odd := _minority(joins, lambda _, join: join.world, len(evidence.ranks)):
        detail = Detail.WORLD_SIZE
    elif odd := _minority(joins, lambda _, j: _place(j.endpoint), _place(evidence.launch.endpoint)):
        if any(join.is_cut_off for _, join in odd):
            return None
        detail = Detail.ENDPOINT
    else:
        claims = Counter(rank.number + join.offset for rank, join in joins)
        odd = [(r, j) for r, j in joins if j.offset and claims[r.number + j.offset] > 1]
        if not odd:
            return None
        detail = Detail.RANK_NUMBER
    verdict = blame("settings-differ", [rank for rank, _ in odd], odd[0][1].stack)
    return verdict._replace(detail=detail)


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
    waiting, join = [rank for rank, _ in joining], joining[0][1]
    if left := evidence.having(GONE):
        return ranks_left(left, waiting)
    if waiting[0].condition.inside == stacks.AGENT:
        return blameless("missing-ranks", waiting)._replace(detail=Detail.WHOLE_NODES)
    present = {rank.number + its.offset for rank, its in _joins(evidence.ranks)}
    absent = [n for n in range(min(join.world, len(present) + 100_000)) if n not in present]
    if not absent:
        return None
    return blameless("missing-ranks", waiting, join.stack)._replace(absent=tuple(absent))


def misfit(evidence: Evidence) -> Verdict | None:
    if not evidence.launch.world:
        return None
    verdict = _wrong_shape(evidence) or _ranks_alone(evidence) or _groups_of_their_own(evidence)
    return verdict and verdict._replace(outcome="refused", exit_code=errors.REFUSED)


def fits(shape: Shape, launch: Launch) -> bool:
    if not shape.distributed:
        return True
    if shape.environment == "SLURMEnvironment" and shape.nodes != launch.nodes:
        return False
    return shape.devices * shape.nodes == launch.world


def _wrong_shape(evidence: Evidence) -> Verdict | None:
    launch = evidence.launch
    for rank in evidence.ranks:
        shape = rank.condition.shape
        # Lightning's fallback environment means that the script has hidden the launch from it.
        if shape and shape.environment != "LightningEnvironment" and not fits(shape, launch):
            return blameless("wrong-shape", [rank], shape.stack)
    return None


def _all_ours(evidence: Evidence) -> bool:
    return evidence.launch.ours and len(evidence.ranks) == evidence.launch.world > 1


def _ranks_alone(evidence: Evidence) -> Verdict | None:
    shapes = [rank.condition.shape for rank in evidence.ranks if not rank.condition.join]
    alone = [shape for shape in shapes if shape and shape.trains_alone]
    if not _all_ours(evidence) or len(alone) < len(evidence.ranks):
        return None
    return blameless("ranks-alone", evidence.ranks, alone[0].stack)


def _groups_of_their_own(evidence: Evidence) -> Verdict | None:
    if not _all_ours(evidence):
        return None
    places = [rank.condition.own_group for rank in evidence.ranks if rank.condition.own_group]
    # Such groups often collide on their port before the last of them has begun.
    if len(places) < (1 if any(r.condition.code for r in evidence.ranks) else len(evidence.ranks)):
        return None
    return blameless("wrong-shape", evidence.ranks, places[0])._replace(detail=Detail.OWN_GROUPS)
