"""Decide when to tell the user about a job that seems stuck but is left running.

run/decider.py asks on every sample that does not end the job. There are four kinds of message:

- NOTE: the job is busy, but makes no progress.
- EXPLAIN: the job shows no sign of life, but no timeout has expired yet.
- WARN: judge/rule.py would end the job, but it is only to be warned of, as with `--on-stall warn`.
- RECOVERED: the job is working again after one of the above.

Unlike the stall timeout, the timers here are not reset by just any activity in the job.
"""

from __future__ import annotations

from collections import defaultdict
from math import inf

from ..base import timings
from ..judge import inputs
from ..judge.rule import EndReason, Rule, contradiction
from ..model import EXPLAIN, LOST, NOTE, RECOVERED, SPINNING, WARN, WORKING, Evidence, Gpu
from . import stalls


class WarningSchedule:
    """Tracks what the user has been told, so that each stall is reported once at each level.

    A stall goes from NOTE to EXPLAIN to WARN, perhaps skipping some, and then to RECOVERED.
    """

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.said = RECOVERED  # the kind of the last message
        self._seconds_idle = 0.0  # since any rank showed a sign of life
        # The time since any rank made progress or, if longer, the longest wait for other ranks.
        self.seconds_without_progress = 0.0
        self._stuck_at = 0.0  # when the job last looked stuck
        self._has_moved_on = False  # The job has made progress since the last message.
        # For each kind of message, how many seconds the pause had lasted when it was last given.
        self._reported_after: dict[str, float] = defaultdict(float)

    def consider(self, evidence: Evidence, overdue: EndReason | None) -> str | None:
        """Take in a new sample, and return the kind of message to give now, or None.

        `overdue` is the reason for which the rule would end the job, if it is only to be warned of.
        """
        reachable = [rank for rank in evidence.live if rank.state != LOST]
        last_alive_at = max(
            (rank.last_alive_at for rank in reachable), default=evidence.now - self.rule.quiet
        )
        self._seconds_idle = self.rule.since(last_alive_at)
        last_progress_at = max((rank.last_progress_at for rank in reachable), default=inf)
        self.seconds_without_progress = max(self.rule.since(last_progress_at), self.rule.waited)
        # After a note, a job may make progress and get stuck again before it counts as recovered.
        if not self.seconds_without_progress:
            self._has_moved_on = True
        action = self._choose(evidence, overdue)
        if action:
            self._has_moved_on = False
            self.said = action
        return action

    def _choose(self, evidence: Evidence, overdue: EndReason | None) -> str | None:
        """Return the kind of message that is due, or None."""
        if overdue:
            seconds = max(self._seconds_idle, self.rule.waited, self.rule.since_collective)
            return WARN if self.said != WARN and self._is_due(WARN, seconds, 0) else None
        if self._has_recovered(evidence) and self.said != RECOVERED:
            return RECOVERED
        may_explain = self.said in (RECOVERED, NOTE) and self._seconds_idle
        if may_explain and self._is_due(EXPLAIN, self._seconds_idle, self._explain_after(evidence)):
            return EXPLAIN
        if self._is_a_mismatch_beside_gpu_work(evidence):
            is_new = self.said != EXPLAIN and self._is_due(EXPLAIN, self.rule.waited, 0)
            return EXPLAIN if is_new else None
        # `others_work` means that processes of the job that are not below any rank are working.
        is_busy = not self._seconds_idle or (evidence.others_work and self.said == RECOVERED)
        if (self.said in (RECOVERED, EXPLAIN) or self._has_moved_on) and is_busy:
            limit = min(timings.NOTE_AFTER, self.rule.stall_limit)
            return NOTE if self._is_due(NOTE, self.seconds_without_progress, limit) else None
        return None

    def _explain_after(self, evidence: Evidence) -> float:
        """Return for how many seconds the ranks must be idle before the stall is explained."""
        if self._is_a_cycle(evidence):
            return timings.EXPLAIN_A_CYCLE
        return inf if evidence.others_work else timings.EXPLAIN_AFTER

    def _has_recovered(self, evidence: Evidence) -> bool:
        """Update when the job last looked stuck, and return whether that is long enough ago."""
        is_working = bool(evidence.having(WORKING, SPINNING)) and not self.rule.waited
        if not is_working or (self.said == NOTE and self.seconds_without_progress):
            self._stuck_at = evidence.now
        # A moment of activity is not enough: ranks also move when torch's timeout or a process
        # above them is ending them.
        return evidence.now - self._stuck_at >= timings.RECOVERY_HOLDS

    def _is_a_cycle(self, evidence: Evidence) -> bool:
        """Return whether all the ranks wait for each other, which is likely a deadlock.

        Looking for that is slow in a large job. So it is done only for a few seconds around the
        time at which it would be reported, and the result is False at any other time.
        """
        due = max(timings.EXPLAIN_A_CYCLE, 2 * self._reported_after[EXPLAIN])
        is_the_time = due <= self._seconds_idle < due + timings.EXPLAIN_A_CYCLE
        all_wait = len(evidence.waiting) == len(evidence.live)
        return is_the_time and all_wait and stalls.explain(evidence).is_a_cycle

    def _is_a_mismatch_beside_gpu_work(self, evidence: Evidence) -> bool:
        """Return whether the ranks' calls cannot pair up, although some GPU shows work.

        That work may come from another job or a desktop. It keeps this job from being ended, but
        the user should still be told about the mismatch.
        """
        is_due = self.rule.waited >= min(timings.EXPLAIN_AFTER, self.rule.stall_limit)
        all_wait = len(evidence.waiting) == len(evidence.live)
        if not (is_due and all_wait and any(r.condition.gpu is Gpu.WORKS for r in evidence.live)):
            return False
        return bool(contradiction(inputs.job_of(evidence))) or stalls.explain(evidence).is_a_cycle

    def _is_due(self, action: str, seconds: float, limit: float) -> bool:
        """Return whether a pause of `seconds` deserves this message, and if so remember its length.

        It must reach `limit`, and be twice as long as the last pause that got this message.
        Otherwise a job that pauses in every epoch would be reported every time.
        """
        if seconds < max(limit, 2 * self._reported_after[action]):
            return False
        self._reported_after[action] = seconds
        return True
