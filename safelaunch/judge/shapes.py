"""A job that cannot work as it was launched. It is refused only before any work could be lost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..base import timings
from ..base.addresses import clean, is_loopback
from ..model import Detail, Evidence, Launch, Rank, Shape, Stack


class Misfit(NamedTuple):
    cause: str
    ranks: Sequence[Rank]
    stack: Stack
    detail: Detail | None = None
    is_certain: bool = True  # If not, the job may be as its owner meant it, and gets a warning.


def misfit(evidence: Evidence) -> Misfit | None:
    if not evidence.launch.world:
        return None
    return _wrong_shape(evidence) or _ranks_alone(evidence) or _groups_of_their_own(evidence)


def may_be_refused(evidence: Evidence, seconds_watched: float) -> bool:
    """The script has only imported and set things up, or a rank has failed already."""
    conditions = [rank.condition for rank in evidence.ranks]
    prepared_for = max(
        (each.setup.shape.prepared_for for each in conditions if each.setup.shape), default=0
    )
    is_early = prepared_for < timings.SETTING_UP and seconds_watched < timings.STARTING_UP
    return is_early or any(each.code for each in conditions)


def fits(shape: Shape, launch: Launch) -> bool:
    if not shape.distributed:
        return True
    if shape.environment == "SLURMEnvironment" and shape.nodes != launch.nodes:
        return False
    return shape.devices * shape.nodes == launch.world


def _wrong_shape(evidence: Evidence) -> Misfit | None:
    for rank in evidence.ranks:
        shape = rank.setup.shape
        # Lightning's fallback environment means that the script has hidden the launch from it.
        if not shape or shape.environment == "LightningEnvironment" or fits(shape, evidence.launch):
            continue
        # One that is never used does no harm, unless it could not even be made.
        if shape.is_used or (shape.environment == "unknown" and rank.code):
            return Misfit("wrong-shape", [rank], shape.stack)
    return None


def _all_ours(evidence: Evidence) -> bool:
    return evidence.launch.ours and len(evidence.ranks) == evidence.launch.world > 1


def _ranks_alone(evidence: Evidence) -> Misfit | None:
    """Each rank may train a fold or a trial of its own, so this is never refused."""
    shapes = [(rank.setup.shape, rank.join) for rank in evidence.ranks]
    # A script that has joined a group before its first Trainer does its own communication.
    alone = [
        shape
        for shape, join in shapes
        if shape and shape.trains_alone and (shape.follows_ddp or not join)
    ]
    if not _all_ours(evidence) or len(alone) < len(evidence.ranks):
        return None
    return Misfit("ranks-alone", evidence.ranks, alone[0].stack, is_certain=False)


def _groups_of_their_own(evidence: Evidence) -> Misfit | None:
    starters = [rank for rank in evidence.ranks if rank.setup.own_group]
    if not starters or not _all_ours(evidence):
        return None
    # Each may run an engine on a port of its own, or start its share of one larger group. It is
    # only certain to go wrong where two processes take the same rank number at the same place.
    claims = Counter(claim for rank in evidence.ranks for claim in _claims_below(rank))
    for rank in starters:
        if any(claims[claim] > 1 for claim in _claims_below(rank)):
            stack = rank.setup.own_group
            return Misfit("wrong-shape", evidence.ranks, stack, Detail.OWN_GROUPS)
    return None


def _claims_below(rank: Rank) -> set[tuple[str, int, int]]:
    """Return the host, port and rank number with which each process below a rank has joined."""
    host, port = clean(rank.setup.own_endpoint)
    if not port:
        return set()
    host = rank.host if is_loopback(host) else host
    return {(host, port, number) for number in rank.setup.own_ranks}
