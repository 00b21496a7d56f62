"""Detect a script that cannot work with the way in which it was launched.

A job's shape is its number of nodes and of devices on each. A misfit is a conflict between the
script and the launch, such as `Trainer(devices=2)` in a job of four ranks on one node.
run/decider.py ends ("refuses") such a job only while no work could be lost, and warns otherwise.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..base import timings
from ..base.addresses import clean, is_loopback
from ..model import Detail, Evidence, Launch, Rank, Shape, Stack


class Misfit(NamedTuple):
    """A conflict between the script and the launch."""

    cause: str  # "wrong-shape" or "ranks-alone"
    ranks: Sequence[Rank]  # the ranks in which it shows
    stack: Stack  # where the script set up the Trainer, Fabric or group in question
    detail: Detail | None = None
    is_certain: bool = True  # If False, the user may have meant it, so the job only gets a warning.


def misfit(evidence: Evidence) -> Misfit | None:
    """Return the job's misfit, or None if it has none or the script starts its own ranks."""
    if not evidence.launch.world:
        return None
    return _wrong_shape(evidence) or _ranks_alone(evidence) or _groups_of_their_own(evidence)


def may_be_refused(evidence: Evidence, seconds_watched: float) -> bool:
    """Return whether the job can be ended for a misfit without losing work.

    It can if the script has only imported and set things up, or if a rank has already failed.
    """
    conditions = [rank.condition for rank in evidence.ranks]
    # `prepared_for` is the seconds from the import of Lightning to the use of a Trainer or Fabric.
    prepared_for = max(
        (each.setup.shape.prepared_for for each in conditions if each.setup.shape), default=0
    )
    is_early = prepared_for < timings.SETTING_UP and seconds_watched < timings.STARTING_UP
    return is_early or any(each.code for each in conditions)


def fits(shape: Shape, launch: Launch) -> bool:
    """Return whether the shape of a Trainer or Fabric agrees with the ranks that were launched."""
    if not shape.distributed:
        return True
    if shape.environment == "SLURMEnvironment" and shape.nodes != launch.nodes:
        return False
    return shape.devices * shape.nodes == launch.world


def _wrong_shape(evidence: Evidence) -> Misfit | None:
    """Return a misfit if some rank's Trainer or Fabric has a shape other than the launch's."""
    for rank in evidence.ranks:
        shape = rank.setup.shape
        # Lightning's fallback environment means that the script has hidden the launch from it.
        if not shape or shape.environment == "LightningEnvironment" or fits(shape, evidence.launch):
            continue
        # A Trainer that is never used does no harm, unless the rank failed while constructing it.
        if shape.is_used or (shape.environment == "unknown" and rank.code):
            return Misfit("wrong-shape", [rank], shape.stack)
    return None


def _all_ours(evidence: Evidence) -> bool:
    """Return whether safelaunch itself launched several ranks, and sees exactly those."""
    return evidence.launch.ours and len(evidence.ranks) == evidence.launch.world > 1


def _ranks_alone(evidence: Evidence) -> Misfit | None:
    """Return an uncertain misfit if every rank trains by itself, without the other ranks.

    Each rank may be training a fold or a trial of its own, so such a job is never refused.
    """
    alone = []
    for rank in evidence.ranks:
        shape = rank.setup.shape
        # A script that has joined a group before its first Trainer does its own communication.
        if shape and shape.trains_alone and (shape.follows_ddp or not rank.join):
            alone.append(shape)
    if not _all_ours(evidence) or len(alone) < len(evidence.ranks):
        return None
    return Misfit("ranks-alone", evidence.ranks, alone[0].stack, is_certain=False)


def _groups_of_their_own(evidence: Evidence) -> Misfit | None:
    """Return a misfit if our ranks each start ranks of their own, and those collide."""
    # `own_group` is where several processes below a rank have joined a group, as after mp.spawn.
    starters = [rank for rank in evidence.ranks if rank.setup.own_group]
    if not starters or not _all_ours(evidence):
        return None
    # Starting ranks is not wrong in itself: each of our ranks may run an engine on its own port, or
    # start its share of one larger group. Failure is certain only if two processes take the same
    # rank number at the same endpoint.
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
