"""Decides, from each new piece of evidence, whether to end the job, warn about it, or do nothing.

Evidence is the state of all the job's ranks at one moment, and run/leader.py passes it in at each
tick. The rules themselves are in judge/. A decision names the function that will explain it, and
run/explainer.py calls that later to get a verdict: the cause, and the ranks to blame. Nothing here
waits or reads a clock, so tests can replay recorded evidence through it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf
from typing import NamedTuple

from ..base import debug_log, timings
from ..base.debug_log import report_internal_error
from ..base.errors import REFUSED
from ..base.iterables import T
from ..explain import failures, stalls, timeouts, verdicts
from ..explain.warning_schedule import WarningSchedule
from ..judge import inputs, outcomes, shapes
from ..judge.outcomes import first_failure
from ..judge.rule import EndReason, Job, Limits, Rule
from ..model import END, NOTE, RECOVERED, WARN, Evidence, Verdict

Explanation = Callable[[Evidence], Verdict]


_END_REASONS = {
    EndReason.CLASH: "ranks wait in collectives that do not match",
    EndReason.DEPARTURE: "a collective needs a rank that has exited or left its group",
    EndReason.RENDEZVOUS: "init_process_group can never complete",
    EndReason.STALL_TIMEOUT: "--stall-timeout has passed",
    EndReason.PROGRESS_TIMEOUT: "--progress-timeout has passed",
    EndReason.STEP_TIMEOUT: "--step-timeout has passed",
}


class Decision(NamedTuple):
    """What is to be done about the job, and how to explain it."""

    action: str  # END, WARN and so on, from model/verdict.py
    explanation: Callable[..., Verdict] = lambda _: Verdict()
    # The seconds until the job will be ended, which may be never. For a NOTE, the seconds for which
    # it has made no progress.
    seconds: float = inf
    fallback: Verdict = Verdict("unknown")  # the verdict to use if explaining fails
    before: Evidence | None = None  # the job as it was before torch's timeout ended a rank, if so

    def explain(self, evidence: Evidence) -> Verdict:
        """Return the verdict for this decision. This may raise."""
        if self.before:
            return self.explanation(evidence, self.before)
        return self.explanation(evidence)


def explain_or(explain: Callable[[Evidence], T], evidence: Evidence, otherwise: T) -> T:
    """Call a function that affects only what is reported. If it raises, return `otherwise`."""
    try:
        return explain(evidence)
    except Exception as error:
        report_internal_error(error, "the report says less")
        return otherwise


class Decider:
    """Applies the rules for failures, stalls and wrong launches to the evidence of one attempt."""

    def __init__(self, limits: Limits, may_end: bool) -> None:
        self.rule = Rule(limits)
        self.may_end = may_end  # False under `--on-stall warn`. A failed job is ended even then.
        self.failed_at: float | None = None  # when we first saw that a rank had failed
        self.long_waits = timeouts.LongWaits()
        self._schedule = WarningSchedule(self.rule)
        self._first_evidence_at = inf
        self._has_warned_of_misfit = False
        self._logged_state = ""
        self._explain_stall: Explanation = verdicts.on_stall

    @property
    def quiet_seconds(self) -> float:
        """Return for how long the job has shown no sign of life."""
        return self.rule.quiet

    @property
    def has_step_timeout(self) -> bool:
        """Whether --step-timeout is in force. If so, the user is warned where it cannot work."""
        return self.rule.limits.step < inf

    @property
    def stall_explanation(self) -> Explanation | None:
        """Return how to explain a job that is stalled but still running, or None if it is not.

        `safelaunch status` uses this to report a stall.
        """
        quiet = self.quiet_seconds
        is_overdue = self._schedule.said == WARN and quiet >= timings.IDLE_BEFORE_PROVEN_DEADLOCK
        return self._explain_stall if is_overdue or quiet >= timings.EXPLAIN_AFTER else None

    def consider(self, evidence: Evidence) -> Decision | None:
        """Advance the clocks to this evidence. Return what is to be done now, if anything."""
        job = inputs.job_of(evidence)
        end_reason = self.rule.consider(job)
        self._log_state(job, end_reason)
        if decision := self._decide_on_misfit(evidence):
            return decision
        if evidence.failure_ends_job and outcomes.failed(evidence):
            return self._decide_on_failure(evidence)
        return self._decide_on_stall(evidence, end_reason)

    def _decide_on_stall(self, evidence: Evidence, end_reason: EndReason | None) -> Decision | None:
        """End the job if the rule says so and we may. Otherwise return any warning that is due."""
        explain_or(self.long_waits.note, evidence, None)
        explain = partial(verdicts.on_stall, ending=end_reason)
        self._explain_stall = explain
        may_end = self.may_end and evidence.launch.probed
        if end_reason and may_end:
            return Decision(END, explain)
        action = explain_or(partial(self._schedule.consider, overdue=end_reason), evidence, None)
        if not action:
            return None
        if action == NOTE:
            return Decision(NOTE, stalls.no_progress, self._schedule.seconds_without_progress)
        if action != RECOVERED and may_end and self.rule.quiet:
            return Decision(action, explain, seconds=self.rule.stall_limit - self.rule.quiet)
        return Decision(action, explain)

    def _decide_on_misfit(self, evidence: Evidence) -> Decision | None:
        """Refuse a script that does not fit the way it was launched, or warn of that once.

        It is refused only if it certainly cannot work, and no work would be lost (judge/shapes.py).
        """
        self._first_evidence_at = min(self._first_evidence_at, evidence.now)
        if self._has_warned_of_misfit:
            return None
        misfit = shapes.misfit(evidence)
        if not misfit:
            return None
        is_early = shapes.may_be_refused(evidence, evidence.now - self._first_evidence_at)
        is_refused = self.may_end and misfit.is_certain and is_early
        self._has_warned_of_misfit = not is_refused
        fallback = Verdict(outcome="refused", exit_code=REFUSED)
        return Decision(END if is_refused else WARN, verdicts.on_misfit, fallback=fallback)

    def _decide_on_failure(self, evidence: Evidence) -> Decision | None:
        """End a job in which a rank has failed, but return None for a moment first.

        News of the rank that failed first may arrive after that of the ranks which it brought
        down. The delay is longer while none of the known failures looks like the original one.
        """
        if self.failed_at is None:
            self.failed_at = evidence.now
        has_origin = explain_or(lambda seen: bool(failures.origins(seen)), evidence, False)
        delay = timings.FAILURE_SETTLES if has_origin else timings.FAILURE_SETTLES_WITHOUT_ORIGIN
        if evidence.live and evidence.now - self.failed_at < delay:
            return None
        code = first_failure((rank.left_at, rank.code or 0) for rank in evidence.ranks)
        return Decision(
            END,
            verdicts.on_failure,
            fallback=Verdict(outcome="failed", exit_code=code),
            before=self.long_waits.just_before(self.failed_at),
        )

    def _log_state(self, job: Job, end_reason: EndReason | None) -> None:
        """Write the rule's view of the job to the debug log, whenever that changes."""
        rule = self.rule
        if end_reason:
            state = f"the rule would end the job: {_END_REASONS[end_reason]}"
            if not self.may_end:
                state += ", but --on-stall is warn"
        elif not job.live:
            state = "no rank is running"
        elif job.is_held:
            state = "the stall timeout is paused, since the job is suspended or at a prompt"
        elif rule.quiet:
            state = (
                "no rank shows a sign of life, and the job will be ended after "
                f"{rule.stall_limit:.0f} s of that"
            )
        elif job.has_other_life:
            state = (
                "the job counts as alive: a process other than its ranks is working, "
                "or some cannot be observed"
            )
        else:
            state = "the job is alive"
        if state != self._logged_state:
            self._logged_state = state
            debug_log.log("decision: %s (quiet for %.0f s)", state, rule.quiet)
