"""Reduce the full `Evidence` about a job to the small `Job` record that judge/rule.py decides on.

The evidence holds stacks, errors and source text. Leaving them out here ensures that the rule,
which may end a job, cannot depend on them. run/decider.py calls `job_of` for every sample.
"""

from __future__ import annotations

from functools import lru_cache
from math import inf

from ..base.addresses import clean
from ..model import Evidence, Join, Launch, Rank
from ..model.states import GONE, LOST, STOPPED, WAITING, Phase
from ..model.torch_calls import POLLING_LOOP
from . import rule


def job_of(evidence: Evidence) -> rule.Job:
    """Return the rule's view of a job. Lost ranks, whose supervisor is silent, are left out."""
    reachable = [rank for rank in evidence.ranks if rank.state != LOST]
    live = [rank.condition for rank in reachable if rank.state != GONE]
    # If only lost ranks remain, the job must not count as suspended, as it would with an empty
    # list. It shows no sign of life, and its timeouts have to keep running.
    live_or_lost = live or [rank.condition for rank in evidence.live]
    is_suspended = all(each.state == STOPPED and not each.uninterruptible for each in live_or_lost)
    # Ranks that we have never heard from may be working, so they count as a sign of life. The
    # exception is when all our ranks are stuck in a rendezvous that cannot reach them.
    cannot_meet = all(each.join and each.join.cannot_meet_others for each in live)
    return rule.Job(
        now=evidence.now,
        ranks=tuple(_rank_of(rank, evidence.launch) for rank in reachable),
        launched=evidence.launch.world,
        is_whole=not evidence.is_partial and len(reachable) == len(evidence.ranks),
        has_other_life=evidence.others_work or (evidence.is_partial and not cannot_meet),
        is_held=is_suspended or any(each.is_attended for each in live),
        has_driver=evidence.has_driver or evidence.may_replace_failed_rank,
        lag=evidence.lag,
    )


def _rank_of(rank: Rank, launch: Launch) -> rule.JudgedRank:
    """Return the rule's view of one rank."""
    condition = rank.condition
    is_gone = rank.state == GONE
    # `counts_calls` is false if the rank's backend has no counter, so that no collective shows.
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
    """Return the rule's view of a call of init_process_group by the rank with this number."""
    # A world size above the number of launched ranks may still be reached: a rank's child may join,
    # and so may processes outside the job if the user chose the port.
    others_may_come = launch.port_was_given or join.has_spare_process
    is_open_to_others = others_may_come and join.world > launch.world
    is_ours = bool(launch.endpoint) and meeting(join.endpoint) == meeting(launch.endpoint)
    return rule.Rendezvous(
        number=number + join.offset,  # the rank number that it claims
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
    """Return a key that is equal for endpoints that refer to the same rendezvous.

    One host has many names, so the key is only the port. Without a port it is the whole endpoint.
    """
    return clean(endpoint)[1] or endpoint
