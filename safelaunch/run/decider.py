"""Puts each piece of evidence to the rules, and has what they decide explained."""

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


class Decision(NamedTuple):
    """What the judge wants done, and how to explain it. run/explainer.py does the explaining."""

    action: str
    explanation: Callable[..., Verdict] = lambda _: Verdict()
    seconds: float = inf  # as in an Event
    fallback: Verdict = Verdict("unknown")  # if explaining fails
    before: Evidence | None = None  # the job as it stood before torch's timeout ended a rank

    def explain(self, evidence: Evidence) -> Verdict:
        return (
            self.explanation(evidence, self.before) if self.before else self.explanation(evidence)
        )


def explain_or(explain: Callable[[Evidence], T], evidence: Evidence, otherwise: T) -> T:
    """Call a function that bears only on what is said. If it raises, return `otherwise`."""
    try:
        return explain(evidence)
    except Exception as error:
        report_internal_error(error, "the report says less")
        return otherwise


class Decider:
    def __init__(self, limits: Limits, may_end: bool) -> None:
        self.rule = Rule(limits)
        self.may_end = may_end
        self.failed_at: float | None = None  # when it first saw that a rank had failed
        self._schedule = WarningSchedule(self.rule)
        self.long_waits = timeouts.LongWaits()
        self._began_at = inf
        self._has_warned_of_misfit = False
        self._logged_state = ""
        self._explain_stall: Explanation = verdicts.on_stall

    def consider(self, evidence: Evidence) -> Decision | None:
        job = inputs.job_of(evidence)
        ending = self.rule.consider(job)
        self._log_clock(job, ending)
        if misfit := self._misfit(evidence):
            return misfit
        if evidence.failure_ends_job and outcomes.failed(evidence):
            return self._failure(evidence)
        explain_or(self.long_waits.note, evidence, None)
        self._explain_stall = explain = partial(verdicts.on_stall, ending=ending)
        may_end = self.may_end and evidence.launch.probed
        if ending and may_end:
            return Decision(END, explain)
        action = explain_or(partial(self._schedule.consider, overdue=ending), evidence, None)
        if action == NOTE:
            return Decision(NOTE, stalls.no_progress, self._schedule.seconds_without_progress)
        if action and action != RECOVERED and may_end and self.rule.quiet:
            return Decision(action, explain, self.rule.stall_limit - self.rule.quiet)
        return Decision(action, explain) if action else None

    def _log_clock(self, job: Job, ending: EndReason | None) -> None:
        """Log what the rule makes of the job, whenever that changes."""
        rule = self.rule
        if ending:
            state = f"the rule would end the job: {ending.name.lower().replace('_', ' ')}"
            state += "" if self.may_end else ", but --on-stall is warn"
        elif not job.live:
            state = "no rank is running"
        elif job.is_held:
            state = "no clock runs, since the job is suspended or at a prompt"
        elif rule.quiet:
            state = (
                f"no rank shows life, and the job is ended after {rule.stall_limit:.0f} s of that"
            )
        elif job.has_other_life:
            state = "the job counts as alive: another of its processes works, or some are unseen"
        else:
            state = "the job is alive"
        if state != self._logged_state:
            self._logged_state = state
            debug_log.log("decision: %s (quiet for %.0f s)", state, rule.quiet)

    @property
    def stall(self) -> Explanation | None:
        """Of a job that shows no sign of life, and has been left to run."""
        quiet = self.rule.quiet
        is_overdue = self._schedule.said == WARN and quiet >= timings.STILL_FOR_CONTRADICTION
        return self._explain_stall if is_overdue or quiet >= timings.EXPLAIN_AFTER else None

    def _misfit(self, evidence: Evidence) -> Decision | None:
        self._began_at = min(self._began_at, evidence.now)
        if self._has_warned_of_misfit or not (misfit := shapes.misfit(evidence)):
            return None
        is_early = shapes.may_be_refused(evidence, evidence.now - self._began_at)
        is_refused = self.may_end and misfit.is_certain and is_early
        self._has_warned_of_misfit = not is_refused
        fallback = Verdict(outcome="refused", exit_code=REFUSED)
        return Decision(END if is_refused else WARN, verdicts.on_misfit, fallback=fallback)

    def _failure(self, evidence: Evidence) -> Decision | None:
        """The group is ended once there has been time for news of the first rank to fail."""
        if self.failed_at is None:
            self.failed_at = evidence.now
        has_origin = explain_or(lambda each: bool(failures.origins(each)), evidence, False)
        settles = timings.FAILURE_SETTLES if has_origin else timings.FAILURE_SETTLES_WITHOUT_ORIGIN
        if evidence.live and evidence.now - self.failed_at < settles:
            return None
        code = first_failure((r.left_at, r.code or 0) for r in evidence.ranks)
        return Decision(
            END,
            verdicts.on_failure,
            fallback=Verdict(outcome="failed", exit_code=code),
            before=self.long_waits.just_before(self.failed_at),
        )
