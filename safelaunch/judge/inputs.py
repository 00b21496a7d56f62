"""From all the evidence to the little that the rule may see."""

from __future__ import annotations

from functools import lru_cache
from math import inf

from ..base.addresses import clean
from ..model import Evidence, Join, Launch, Rank
from ..model.states import GONE, LOST, STOPPED, WAITING, Phase
from ..model.torch_calls import POLLING_LOOP
from . import rule


def job_of(evidence: Evidence) -> rule.Job:
    heard = [rank for rank in evidence.ranks if rank.state != LOST]
    live = [rank.condition for rank in heard if rank.state != GONE]
    # A job whose only ranks are on lost nodes shows no life, and is not held.
    unlost = live or [rank.condition for rank in evidence.live]
    is_suspended = all(each.state == STOPPED and not each.uninterruptible for each in unlost)
    # Ranks that we never heard from may be working, unless ours could not even meet them.
    cannot_meet = all(each.join and each.join.is_in_vain for each in live)
    return rule.Job(
        now=evidence.now,
        ranks=tuple(_rank_of(rank, evidence.launch) for rank in heard),
        launched=evidence.launch.world,
        is_whole=not evidence.is_partial and len(heard) == len(evidence.ranks),
        has_other_life=evidence.others_work or (evidence.is_partial and not cannot_meet),
        is_held=is_suspended or any(each.is_attended for each in live),
        has_driver=evidence.has_driver or evidence.may_be_mended,
        lag=evidence.lag,
    )


def _rank_of(rank: Rank, launch: Launch) -> rule.JudgedRank:
    condition = rank.condition
    is_gone = rank.state == GONE
    is_in_a_group = condition.phase is Phase.JOINED and condition.counts_calls
    return rule.JudgedRank(
        number=rank.number,
        last_alive_at=rank.last_alive_at,
        waits_since=rank.last_working_at if rank.state == WAITING else inf,
        last_collective_at=rank.last_collective_at if is_in_a_group else None,
        polls=rank.inside == POLLING_LOOP,
        is_gone=is_gone,
        has_left=is_gone or condition.phase is Phase.LEFT_GROUP,
        rendezvous=rank.join and _rendezvous_of(rank.join, rank.number, launch),
        record=rank.record,
    )


def _rendezvous_of(join: Join, number: int, launch: Launch) -> rule.Rendezvous:
    # A larger world may be filled by a rank's child, or by outsiders who know the user's port.
    others_may_come = launch.port_was_given or join.has_spare_process
    is_open_to_others = others_may_come and join.world > launch.world
    is_ours = bool(launch.endpoint) and meeting(join.endpoint) == meeting(launch.endpoint)
    return rule.Rendezvous(
        number=number + join.offset,
        world=join.world,
        meeting=meeting(join.endpoint),
        is_ours=is_ours and not is_open_to_others,
        is_done=join.done,
        checks_calls=join.debug == "DETAIL",
        backend=join.backend,
        timeout=join.timeout,
    )


@lru_cache(maxsize=64)
def meeting(endpoint: str) -> object:
    """One host has many names, so only the port tells two rendezvous apart."""
    return clean(endpoint)[1] or endpoint
