"""When torch's own timeout comes first, it ends a rank that waited, and not the one at fault."""

from __future__ import annotations

from math import inf

from ..base import timings
from ..base.iterables import first
from ..model import Detail, Evidence, Rank, Verdict, numbers
from ..model.stacks import innermost_user_frame
from ..model.states import GONE, WAITING
from . import stalls
from .blame import blame


def _timeout_of(rank: Rank) -> float:
    """After which torch gives up on its wait; 0 if that is not known."""
    record = rank.record
    join = rank.join
    groups = [record.making] if record.making else list(map(record.group_of, record.pending))
    return min((g.timeout for g in groups or record.groups), default=join.timeout if join else 0.0)


def having_waited(evidence: Evidence, share: float = 0.5) -> list[Rank]:
    """For that share of their timeouts. On NCCL the host stops only some time after the call."""
    waiting = evidence.waiting
    return [r for r in waiting if 0 < _timeout_of(r) * share < evidence.age(r.last_working_at)]


class LongWaits:
    """Remembers the job as it stood while some wait neared its timeout."""

    def __init__(self) -> None:
        self._evidence = Evidence(-inf)
        self._seen_at = -inf
        self.described = Evidence()  # The closer look for a warning holds while the ranks stand.

    def note(self, evidence: Evidence) -> None:
        if not having_waited(evidence):
            return
        self._seen_at = evidence.now
        kept = self._evidence
        # The ranks are aborted one by one, and each then stops waiting.
        is_whole = len(evidence.waiting) >= len(kept.waiting)
        if is_whole or evidence.age(kept.now) > timings.DEATH_FOLLOWS_TIMEOUT:
            self._evidence = evidence

    def just_before(self, time: float) -> Evidence | None:
        if time - self._seen_at > timings.DEATH_FOLLOWS_TIMEOUT:
            return None
        kept = self._evidence
        has_stood = all(rank.last_working_at < self.described.now for rank in kept.ranks)
        return self.described._replace(now=kept.now) if has_stood else kept


def left_to_torch(evidence: Evidence) -> float:
    """The seconds until it gives up on a wait."""
    waiting = filter(_timeout_of, evidence.waiting)
    return min((_timeout_of(r) - evidence.age(r.last_working_at) for r in waiting), default=inf)


def explain(before: Evidence, failed: list[Rank]) -> Verdict | None:
    """From the job as it stood before those ranks failed."""
    dead = set(numbers(failed))
    if dead.isdisjoint(numbers(having_waited(before))):
        return None
    timed_out = tuple(rank for rank in before.waiting if rank.number in dead)
    busy = [rank for rank in before.live if rank.condition.is_busy and rank not in timed_out]
    if not busy or stalls.gpu_fault(before):
        return stalls.explain(before)._replace(timed_out=timed_out)
    busy = [rank for rank in busy if rank.state != WAITING] or busy
    return blame("rank-crashed", busy, detail=Detail.KEPT_PEERS_WAITING, timed_out=timed_out)


def at_present_line(verdict: Verdict, evidence: Evidence) -> Verdict:
    """Of a rank that works, no stack is kept until it is asked for."""
    lines = (
        innermost_user_frame(rank.stack)
        for rank in evidence.live
        if rank.number in verdict.culprits
    )
    return verdict._replace(where=verdict.where or first(lines))


def where_they_waited(evidence: Evidence, verdict: Verdict) -> Evidence:
    """An aborted call returns, so a rank that has timed out dies at some innocent later line."""
    stacks = {rank.number: rank.stack for rank in verdict.timed_out}

    def put_back(rank: Rank) -> Rank:
        if rank.number not in stacks or rank.state != GONE:
            return rank
        stack = stacks[rank.number]
        error = rank.error
        return rank.with_condition(
            left_from=stack, error=error._replace(stack=stack) if error and error.type else None
        )

    return evidence._replace(ranks=tuple(map(put_back, evidence.ranks)))
