"""When to speak and when to end a job: the clocks, advanced by one piece of evidence at a time."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..model.evidence import DEBUGGER, LOST, SPINNING, STOPPED, WAITING, WORKING, Evidence
from . import collectives, failures, joining, shapes, stacks, stalls
from .verdict import Verdict

EXPLAIN_AFTER = 30
_STILL_FOR_PROOF = 5  # seconds without a change in any rank
_PROOF_HOLDS = 1.4  # seconds of that in which the proof stood
_SETTLE, _SETTLE_WITHOUT_ORIGIN = 0.4, 2  # for news of the rank that failed first

END, WARN, EXPLAIN, NOTE, RECOVERED = "end", "warn", "explain", "note", "recovered"


class Limits(NamedTuple):
    stall: float = 300
    progress: float = math.inf
    kill: bool = True
    stall_was_set: bool = False


class Decision(NamedTuple):
    action: str
    verdict: Verdict | None = None


class Judge:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.suspects = False  # worth the cost of reading the recorders
        self.hurries = False  # a proof may be near
        self.quiet = 0.0  # seconds in which nothing has worked
        self.waited = 0.0  # seconds in which some rank has waited
        self.failed_at: float | None = None
        self._now: float | None = None
        self._proven_at: float | None = None
        self._explain_after: float = EXPLAIN_AFTER
        self._said, self._was_proven = "", False

    def consider(self, evidence: Evidence) -> Decision | None:
        self.advance(evidence)
        if verdict := shapes.misfit(evidence):
            return Decision(END, verdict)
        if evidence.shared_fate and failures.failed(evidence):
            return self._failure(evidence)
        if verdict := self._proof(evidence):
            return self._stalled(verdict, True)
        if self.quiet and joining.may_be_napping(evidence):
            return None
        if self.quiet >= self.limits.stall:
            if self._said == WARN:
                return None
            return self._stalled(stalls.explain(evidence), self.may_end(evidence))
        if self.waited >= self.limits.progress and not self.quiet:
            return self._stalled(stalls.no_progress(evidence), True)
        return self._remark(evidence)

    def advance(self, evidence: Evidence) -> None:
        elapsed = 0 if self._now is None else evidence.now - self._now
        self._now = evidence.now
        heard = [rank for rank in evidence.live if rank.state != LOST]
        states = {rank.state for rank in heard}
        suspended = states == {STOPPED} and not any(r.condition.uninterruptible for r in heard)
        if not heard or DEBUGGER in states or suspended:
            self.quiet, self.waited, self.suspects, self.hurries = 0, 0, False, False
            return
        self.suspects = WORKING not in states and (WAITING in states or len(heard) > 1)
        self.quiet = min(self.quiet + elapsed, evidence.age(max(rank.active for rank in heard)))
        since = min((rank.progressed for rank in heard if rank.state == WAITING), default=math.inf)
        self.waited = min(self.waited + elapsed, evidence.age(since))
        self.hurries = self.suspects and 0 < self.waited < 2 * _STILL_FOR_PROOF

    def _failure(self, evidence: Evidence) -> Decision | None:
        if self.failed_at is None:
            self.failed_at = evidence.now
        settle = _SETTLE if failures.origins(evidence) else _SETTLE_WITHOUT_ORIGIN
        if evidence.live and evidence.now - self.failed_at < settle:
            return None
        return Decision(END, failures.explain(evidence))

    def _proof(self, evidence: Evidence) -> Verdict | None:
        live, verdict = evidence.live, None
        if self.suspects and self._said != WARN and all(rank.condition.fresh for rank in live):
            still = evidence.age(max(rank.progressed for rank in live))
            if still >= _STILL_FOR_PROOF - _PROOF_HOLDS and not evidence.having(LOST):
                verdict = prove(evidence)
        if not verdict:
            self._proven_at = None
            return None
        if self._proven_at is None:
            self._proven_at = evidence.now
        return verdict if evidence.now - self._proven_at >= _PROOF_HOLDS else None

    def _stalled(self, verdict: Verdict, may_end: bool) -> Decision | None:
        if may_end and self.limits.kill:
            return Decision(END, verdict)
        return self._once(WARN, verdict)

    def _remark(self, evidence: Evidence) -> Decision | None:
        # Ranks in a proven deadlock may spin, so for them only real work counts.
        goes_on = evidence.having(WORKING) or (evidence.having(SPINNING) and not self._was_proven)
        if self._said and not self.quiet and not self.waited and goes_on:
            self._said = ""
            self._explain_after *= 2  # a job that pauses every epoch need not hear of it each time
            return Decision(RECOVERED)
        if self.quiet >= self._explain_after and self._said in ("", NOTE):
            return self._once(EXPLAIN, stalls.explain(evidence))
        if self.waited >= self.limits.stall and not self.quiet and not self._said:
            return self._once(NOTE, stalls.no_progress(evidence))
        return None

    def _once(self, action: str, verdict: Verdict) -> Decision | None:
        said, self._said, self._was_proven = self._said, action, verdict.proven
        return None if said == action else Decision(action, verdict)

    def may_end(self, evidence: Evidence) -> bool:
        """Whether running out of --stall-timeout is reason enough."""
        if not evidence.launch.probed:
            return False
        live = evidence.live
        if all(rank.condition.inside == stacks.AGENT for rank in live):
            return self.limits.stall_was_set  # the other nodes may still be in a queue
        if out_of_sight(evidence):
            return self.limits.stall_was_set and bool(joining.unreachable(evidence))
        joins = [rank.condition.join for rank in evidence.ranks if rank.condition.join]
        known = len(evidence.ranks)
        if any(join.world > known and not joining.is_private(evidence, join) for join in joins):
            return self.limits.stall_was_set
        is_distributed = evidence.launch.world > 1 or any(join.world > 1 for join in joins)
        return self.limits.stall_was_set or is_distributed or bool(evidence.having(WAITING))


def reconsider(verdict: Verdict, evidence: Evidence) -> Verdict:
    """The same verdict, with the stacks that can be had only once a job is to be ended."""
    if verdict.proven:
        return prove(evidence) or verdict
    again = (stalls.no_progress if verdict.cause == "no-progress" else stalls.explain)(evidence)
    return again if again.cause == verdict.cause else verdict


def out_of_sight(evidence: Evidence) -> bool:
    """Some ranks have no supervisor that we hear from, and they may be working."""
    known = len(evidence.ranks)
    joins = (rank.condition.join for rank in evidence.ranks)
    return known < evidence.launch.world or any(j and j.done and j.world > known for j in joins)


def prove(evidence: Evidence) -> Verdict | None:
    if out_of_sight(evidence) or not evidence.live:
        return None
    verdict = joining.cannot_meet(evidence) or collectives.deadlock(evidence)
    if not verdict:
        return None
    # A rank that waits in a `finally` is there because of its exception.
    return (stalls.raised_and_stuck(evidence) or verdict)._replace(proven=True)
