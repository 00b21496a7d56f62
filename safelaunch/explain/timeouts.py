"""When torch's own timeout comes first, it ends a rank that waited, and not the one at fault."""

from __future__ import annotations

import math

from ..base import timings
from ..model import Detail, Evidence, Rank, Verdict, numbers
from ..model.states import GONE, WAITING
from . import stalls
from .blame import blame
from .stacks import users_frame


def _timeout_of(rank: Rank) -> float:
    """After which torch gives up on its wait; 0 if that is not known."""
    record, join = rank.record, rank.condition.join
    groups = [record.making] if record.making else list(map(record.group_of, record.pending))
    return min((g.timeout for g in groups or record.groups), default=join.timeout if join else 0.0)


def _running_out(evidence: Evidence) -> list[Rank]:
    """Half will do: torch counts from the call, and on NCCL the host stops some time after it."""
    waiting = evidence.having(WAITING)
    return [r for r in waiting if 0 < _timeout_of(r) < 2 * evidence.age(r.progressed)]


class LongWaits:
    """Remembers the job as it stood while some wait neared its timeout."""

    def __init__(self) -> None:
        self._evidence, self._seen_at = Evidence(-math.inf, ()), -math.inf

    def note(self, evidence: Evidence) -> None:
        if not _running_out(evidence):
            return
        self._seen_at, kept = evidence.now, self._evidence
        # The ranks are aborted one by one, and each then stops waiting.
        is_whole = len(evidence.having(WAITING)) >= len(kept.having(WAITING))
        if is_whole or evidence.age(kept.now) > timings.DEATH_FOLLOWS_TIMEOUT:
            self._evidence = evidence

    def just_before(self, time: float) -> Evidence | None:
        return self._evidence if time - self._seen_at < timings.DEATH_FOLLOWS_TIMEOUT else None


def left_to_torch(evidence: Evidence) -> float:
    """The seconds until it gives up on a wait."""
    waiting = filter(_timeout_of, evidence.having(WAITING))
    return min((_timeout_of(r) - evidence.age(r.progressed) for r in waiting), default=math.inf)


def overdue(evidence: Evidence) -> list[Rank]:
    waiting = evidence.having(WAITING)
    return [r for r in waiting if 0 < _timeout_of(r) < evidence.age(r.progressed)]


def explain(before: Evidence, failed: list[Rank]) -> Verdict | None:
    """From the job as it stood before those ranks failed."""
    dead = set(numbers(failed))
    if dead.isdisjoint(numbers(_running_out(before))):
        return None
    timed_out = tuple(rank for rank in before.having(WAITING) if rank.number in dead)
    busy = [rank for rank in before.live if rank.condition.is_busy and rank not in timed_out]
    if not busy or stalls.gpu_fault(before):
        return stalls.explain(before)._replace(timed_out=timed_out)
    busy = [rank for rank in busy if rank.state != WAITING] or busy
    verdict = blame("rank-crashed", busy, busy[0].condition.stack)
    return verdict._replace(detail=Detail.KEPT_PEERS_WAITING, timed_out=timed_out)


def at_present_line(verdict: Verdict, evidence: Evidence) -> Verdict:
    """Of a rank that works, no stack is kept until it is asked for."""
    if not verdict.timed_out:
        return verdict
    stacks = (rank.condition.stack for rank in evidence.live if rank.number in verdict.culprits)
    return verdict._replace(where=verdict.where or users_frame(next(stacks, ())))


def where_they_waited(evidence: Evidence, verdict: Verdict) -> Evidence:
    """An aborted call returns, so a rank that has timed out dies at some innocent later line."""
    stacks = {rank.number: rank.condition.stack for rank in verdict.timed_out}

    def put_back(rank: Rank) -> Rank:
        if rank.number not in stacks or rank.state != GONE:
            return rank
        error = rank.condition.error if rank.condition.error and rank.condition.error.type else None
        error = error and error._replace(stack=stacks[rank.number])
        condition = rank.condition._replace(left_from=stacks[rank.number], error=error)
        return rank._replace(condition=condition)

    return evidence._replace(ranks=tuple(map(put_back, evidence.ranks))) if stacks else evidence
