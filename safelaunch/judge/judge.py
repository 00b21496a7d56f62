"""When to speak and when to end a job: the clocks, advanced by one piece of evidence at a time."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..base import timings
from ..model import END, EXPLAIN, NOTE, RECOVERED, WARN, Decision, Evidence, Outlook, Verdict
from ..model.states import DEBUGGER, LOST, SPINNING, STOPPED, WAITING, WORKING
from . import collectives, joining, outcomes, stacks, stalls


class Limits(NamedTuple):
    stall: float
    progress: float
    kill: bool
    stall_was_set: bool


class Attention(NamedTuple):
    """How closely the judge needs the ranks to be watched."""

    deep: bool = False  # their recorders are worth the cost of reading
    hurry: bool = False  # a proof may be near


class Judge:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.attention = Attention()
        self.failed_at: float | None = None  # when it first saw that a rank had failed
        self._quiet = 0.0  # seconds in which nothing has worked
        self._waited = 0.0  # seconds in which some rank has waited
        self._now: float | None = None
        self._proven_at: float | None = None
        self._recoveries = 0
        self._said = Decision(RECOVERED)  # An episode goes from NOTE to EXPLAIN to WARN, and back.

    def consider(self, evidence: Evidence) -> Decision | None:
        self._advance(evidence)
        if verdict := joining.misfit(evidence):
            return Decision(END, verdict)
        if evidence.shared_fate and outcomes.failed(evidence):
            return self._failure(evidence)
        if verdict := self._proof(evidence):
            return self._stalled(verdict, evidence, may_end=True)
        if self._quiet and joining.may_be_napping(evidence):
            return None
        if self._quiet >= self.limits.stall:
            if self._said.action == WARN:
                return None
            return self._stalled(stalls.explain(evidence), evidence, self._may_end(evidence))
        if self._waited >= self.limits.progress and not self._quiet:
            return self._stalled(stalls.no_progress(evidence), evidence, may_end=True)
        return self._remark(evidence)

    def _advance(self, evidence: Evidence) -> None:
        elapsed = 0 if self._now is None else evidence.now - self._now
        self._now = evidence.now
        heard = [rank for rank in evidence.live if rank.state != LOST]
        states = {rank.state for rank in heard}
        suspended = states == {STOPPED} and not any(r.condition.uninterruptible for r in heard)
        if not heard or DEBUGGER in states or suspended:
            self._quiet, self._waited, self.attention = 0, 0, Attention()
            return
        self._quiet = min(self._quiet + elapsed, evidence.age(max(rank.active for rank in heard)))
        since = min((rank.progressed for rank in heard if rank.state == WAITING), default=math.inf)
        self._waited = min(self._waited + elapsed, evidence.age(since))
        suspects = WORKING not in states and (WAITING in states or len(heard) > 1)
        hurry = suspects and 0 < self._waited < 2 * timings.STILL_FOR_PROOF
        self.attention = Attention(deep=suspects, hurry=hurry)

    def _failure(self, evidence: Evidence) -> Decision | None:
        if self.failed_at is None:
            self.failed_at = evidence.now
        has_origin = bool(outcomes.origins(evidence))
        settles = timings.FAILURE_SETTLES if has_origin else timings.FAILURE_SETTLES_WITHOUT_ORIGIN
        if evidence.live and evidence.now - self.failed_at < settles:
            return None
        return Decision(END, outcomes.explain_failure(evidence))

    def _proof(self, evidence: Evidence) -> Verdict | None:
        live, verdict = evidence.live, None
        wanted = self.attention.deep and self._said.action != WARN
        if wanted and all(rank.condition.fresh for rank in live) and not evidence.having(LOST):
            still = evidence.age(max(rank.progressed for rank in live))
            if still >= timings.STILL_FOR_PROOF - timings.PROOF_HOLDS:
                verdict = prove(evidence)
        if not verdict:
            self._proven_at = None
            return None
        if self._proven_at is None:
            self._proven_at = evidence.now
        return verdict if evidence.now - self._proven_at >= timings.PROOF_HOLDS else None

    def _stalled(self, verdict: Verdict, evidence: Evidence, may_end: bool) -> Decision | None:
        if may_end and self.limits.kill:
            return Decision(END, verdict)
        return self._once(Decision(WARN, verdict, *self._outlook(evidence)))

    def _remark(self, evidence: Evidence) -> Decision | None:
        said, spinning = self._said, evidence.having(SPINNING)
        # Ranks in a proven deadlock may spin, so for them only real work counts.
        goes_on = evidence.having(WORKING) or (spinning and not said.verdict.proven)
        if said.action != RECOVERED and not self._quiet and not self._waited and goes_on:
            self._recoveries += 1
            return self._once(Decision(RECOVERED))
        # A job that pauses every epoch need not hear of it each time.
        is_due = self._quiet >= timings.EXPLAIN_AFTER * 2 ** min(self._recoveries, 64)
        if is_due and said.action in (RECOVERED, NOTE):
            return self._once(Decision(EXPLAIN, stalls.explain(evidence), *self._outlook(evidence)))
        if self._waited >= self.limits.stall and not self._quiet and said.action == RECOVERED:
            outlook = Outlook.NEEDS_A_TIMEOUT if self.limits.progress == math.inf else None
            return self._once(Decision(NOTE, stalls.no_progress(evidence), outlook, self._waited))
        return None

    def _once(self, decision: Decision) -> Decision | None:
        said, self._said = self._said, decision
        return None if said.action == decision.action else decision

    def _outlook(self, evidence: Evidence) -> tuple[Outlook, float]:
        if not self.limits.kill:
            return Outlook.ONLY_WARNS, 0
        if self._may_end(evidence) and self.limits.stall < math.inf:
            return Outlook.WILL_END, self.limits.stall - self._quiet
        awaits_nodes = any(rank.condition.inside == stacks.AGENT for rank in evidence.ranks)
        if evidence.is_partial and not awaits_nodes:
            return Outlook.NOT_ALL_LINKED, 0
        return Outlook.NEEDS_A_TIMEOUT if evidence.launch.probed else Outlook.NOT_PROBED, 0

    def _may_end(self, evidence: Evidence) -> bool:
        """Whether running out of --stall-timeout is reason enough."""
        if not evidence.launch.probed:
            return False
        if all(rank.condition.inside == stacks.AGENT for rank in evidence.live):
            return self.limits.stall_was_set  # The other nodes may still be in a queue.
        if evidence.is_partial:
            return self.limits.stall_was_set and bool(joining.unreachable(evidence))
        joins = [rank.condition.join for rank in evidence.ranks if rank.condition.join]
        known = len(evidence.ranks)
        if any(join.world > known and not joining.is_private(evidence, join) for join in joins):
            return self.limits.stall_was_set  # Somebody may yet start the rest by hand.
        is_distributed = evidence.launch.world > 1 or any(join.world > 1 for join in joins)
        return self.limits.stall_was_set or is_distributed or bool(evidence.having(WAITING))


def reconsider(verdict: Verdict, evidence: Evidence) -> Verdict:
    """The same verdict, with the stacks that can be had only once a job is to be ended."""
    if verdict.proven:
        return prove(evidence) or verdict
    again = (stalls.no_progress if verdict.cause == "no-progress" else stalls.explain)(evidence)
    return again if again.cause == verdict.cause else verdict


def prove(evidence: Evidence) -> Verdict | None:
    if evidence.is_partial or not evidence.live:
        return None
    verdict = joining.cannot_meet(evidence) or collectives.deadlock(evidence)
    if not verdict:
        return None
    # A rank that waits in a `finally` is there because of its exception.
    return (stalls.raised_and_stuck(evidence) or verdict)._replace(proven=True)
