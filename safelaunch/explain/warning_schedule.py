"""When to speak of a job that is left running. These clocks are not reset by mere activity."""

from __future__ import annotations

from collections import defaultdict
from math import inf

from ..base import timings
from ..judge import inputs
from ..judge.rule import EndReason, Rule, contradiction
from ..model import EXPLAIN, LOST, NOTE, RECOVERED, SPINNING, WARN, WORKING, Evidence, Gpu
from . import stalls


class WarningSchedule:
    """An episode goes from NOTE to EXPLAIN to WARN, perhaps skipping some, and to RECOVERED."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.said = RECOVERED
        self.still = 0.0  # seconds since any rank showed a sign of life
        self.seconds_without_progress = (
            0.0  # since any got somewhere, or for which some have waited
        )
        self._stuck_at = 0.0
        self._has_moved_on = False  # since we last spoke
        self._spoken_after: dict[str, float] = defaultdict(float)

    def consider(self, evidence: Evidence, overdue: EndReason | None) -> str | None:
        """`overdue` is an ending that the user has told us only to warn of."""
        heard = [rank for rank in evidence.live if rank.state != LOST]
        last_alive_at = max(
            (rank.last_alive_at for rank in heard), default=evidence.now - self.rule.quiet
        )
        self.still = self.rule.since(last_alive_at)
        unmoved = self.rule.since(max((rank.last_progress_at for rank in heard), default=inf))
        self.seconds_without_progress = max(unmoved, self.rule.waited)
        # A job may get somewhere after a note, and stick again before it is said to recover.
        self._has_moved_on |= not self.seconds_without_progress
        action = self._choose(evidence, overdue)
        self._has_moved_on &= not action
        self.said = action or self.said
        return action

    def _choose(self, evidence: Evidence, overdue: EndReason | None) -> str | None:
        if overdue:
            seconds = max(self.still, self.rule.waited, self.rule.since_collective)
            return WARN if self.said != WARN and self._is_due(WARN, seconds, 0) else None
        if self._has_recovered(evidence) and self.said != RECOVERED:
            return RECOVERED
        if self.said in (RECOVERED, NOTE) and self.still:
            limit = inf if evidence.others_work else timings.EXPLAIN_AFTER
            limit = timings.EXPLAIN_A_CYCLE if self._is_a_cycle(evidence) else limit
            if self._is_due(EXPLAIN, self.still, limit):
                return EXPLAIN
        if self._is_a_mismatch_beside_gpu_work(evidence):
            is_new = self.said != EXPLAIN and self._is_due(EXPLAIN, self.rule.waited, 0)
            return EXPLAIN if is_new else None
        is_busy = not self.still or (evidence.others_work and self.said == RECOVERED)
        if (self.said in (RECOVERED, EXPLAIN) or self._has_moved_on) and is_busy:
            limit = min(timings.NOTE_AFTER, self.rule.stall_limit)
            return NOTE if self._is_due(NOTE, self.seconds_without_progress, limit) else None
        return None

    def _has_recovered(self, evidence: Evidence) -> bool:
        goes_on = bool(evidence.having(WORKING, SPINNING)) and not self.rule.waited
        if not goes_on or (self.said == NOTE and self.seconds_without_progress):
            self._stuck_at = evidence.now
        # Ranks also stir when torch's timeout or a driver is ending them.
        return evidence.now - self._stuck_at >= timings.RECOVERY_HOLDS

    def _is_a_cycle(self, evidence: Evidence) -> bool:
        """Looking for one is slow in a large job, so that is done only around the time to speak."""
        due = max(timings.EXPLAIN_A_CYCLE, 2 * self._spoken_after[EXPLAIN])
        is_the_time = due <= self.still < due + timings.EXPLAIN_A_CYCLE
        all_wait = len(evidence.waiting) == len(evidence.live)
        return is_the_time and all_wait and stalls.explain(evidence).is_a_cycle

    def _is_a_mismatch_beside_gpu_work(self, evidence: Evidence) -> bool:
        """Return whether the ranks' calls cannot pair up, although some GPU shows work.

        That work may be a neighbour's or a desktop's. It keeps the job alive, but not unexplained.
        """
        is_due = self.rule.waited >= min(timings.EXPLAIN_AFTER, self.rule.stall_limit)
        all_wait = len(evidence.waiting) == len(evidence.live)
        if not (is_due and all_wait and any(r.condition.gpu is Gpu.WORKS for r in evidence.live)):
            return False
        return bool(contradiction(inputs.job_of(evidence))) or stalls.explain(evidence).is_a_cycle

    def _is_due(self, action: str, seconds: float, limit: float) -> bool:
        """A job that pauses every epoch hears of it again only when a pause is twice as long."""
        if seconds < max(limit, 2 * self._spoken_after[action]):
            return False
        self._spoken_after[action] = seconds
        return True
