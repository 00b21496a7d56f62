"""Explain a job that torch's own collective timeout has ended before safelaunch did.

That timeout kills a rank that was waiting, and not the rank at fault. By then the waits are no
longer visible. So run/decider.py keeps a snapshot from shortly before in a `LongWaits`, and
failures.py uses it to blame the rank that the others were waiting for.
"""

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
    """Return the seconds after which torch gives up on this rank's wait, or 0 if unknown.

    That is the timeout of the group that it is creating, or the shortest among the groups of its
    pending calls. Failing those, it is the shortest of all its groups, or that of its rendezvous.
    """
    record = rank.record
    if record.making:
        return record.making.timeout
    groups = [record.group_of(call) for call in record.pending] or record.groups
    if groups:
        return min(group.timeout for group in groups)
    return rank.join.timeout if rank.join else 0.0


def having_waited(evidence: Evidence, share: float = 0.5) -> list[Rank]:
    """Return the ranks that have waited for more than this share of their timeout.

    The default is only half because, on NCCL, a rank blocks some time after it has issued the call
    whose timeout is running.
    """
    waiting = evidence.waiting
    return [r for r in waiting if 0 < _timeout_of(r) * share < evidence.age(r.last_working_at)]


class LongWaits:
    """Keeps a snapshot of the job from when some wait was nearing torch's timeout."""

    def __init__(self) -> None:
        self._evidence = Evidence(now=-inf)
        self._seen_at = -inf  # when a long wait was last seen
        # The detailed evidence of the last warning, which run/leader.py sets. It stays valid for as
        # long as no rank moves.
        self.described = Evidence()

    def note(self, evidence: Evidence) -> None:
        """Keep this snapshot if it shows a long wait, unless a recent one shows more waiters."""
        if not having_waited(evidence):
            return
        self._seen_at = evidence.now
        kept = self._evidence
        # torch aborts the ranks one by one, and each then stops waiting. A snapshot from the middle
        # of that would show only part of the deadlock.
        shows_as_many = len(evidence.waiting) >= len(kept.waiting)
        if shows_as_many or evidence.age(kept.now) > timings.DEATH_FOLLOWS_TIMEOUT:
            self._evidence = evidence

    def just_before(self, time: float) -> Evidence | None:
        """Return the snapshot of a long wait that lasted until shortly before `time`, if any.

        `time` is when a rank failed. If torch's timeout killed it, this snapshot still shows which
        ranks it was waiting for.
        """
        if time - self._seen_at > timings.DEATH_FOLLOWS_TIMEOUT:
            return None
        kept = self._evidence
        is_described_valid = all(rank.last_working_at < self.described.now for rank in kept.ranks)
        return self.described._replace(now=kept.now) if is_described_valid else kept


def seconds_until_torch_timeout(evidence: Evidence) -> float:
    """Return the seconds until torch's timeout ends some rank's wait, or inf if none is known.

    A warning about a stall uses this to tell the user when torch will end the job before we would.
    """
    waiting = filter(_timeout_of, evidence.waiting)
    return min((_timeout_of(r) - evidence.age(r.last_working_at) for r in waiting), default=inf)


def explain(before: Evidence, failed: list[Rank]) -> Verdict | None:
    """Return the verdict on a timeout, from the snapshot taken `before` these ranks failed.

    Return None if none of them had been waiting for long. If other ranks were still busy, those are
    blamed for keeping them waiting. Otherwise the job is explained as any other stall.
    """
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
    """Return the verdict with a culprit's current line, if it has no line yet.

    No stack is kept for a working rank until one is asked for, so an earlier snapshot has none.
    """
    lines = (
        innermost_user_frame(rank.stack)
        for rank in evidence.live
        if rank.number in verdict.culprits
    )
    return verdict._replace(where=verdict.where or first(lines))


def where_they_waited(evidence: Evidence, verdict: Verdict) -> Evidence:
    """Return the evidence with each timed-out rank shown at the line where it had been waiting.

    An aborted call returns, so a rank that has timed out dies at some unrelated later line.
    """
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
