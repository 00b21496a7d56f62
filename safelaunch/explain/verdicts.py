"""The entry points of explain/: one function for each event that needs a verdict.

judge/ decides that a job has stalled, has failed, or does not fit its launch; or a signal arrives.
These functions then turn the `Evidence` (a snapshot of all ranks) into a `Verdict`, which has the
cause, the ranks to blame and a line of code. run/decider.py and run/leader.py choose which to call.

A parting is the point at which two groups of ranks stopped making the same collectives.
"""

from __future__ import annotations

from ..base import timings
from ..base.errors import REFUSED
from ..judge import inputs, rule, shapes
from ..judge.rule import EndReason
from ..model import IDLE, STOPPED, WAITING, WORKING, Detail, Evidence, Rank, Verdict
from . import collectives, failures, find_parting, joining, stalls, timeouts
from .blame import blameless


def on_stall(evidence: Evidence, ending: EndReason | None = None) -> Verdict:
    """Explain a stalled job. `ending` is the reason for which judge/rule.py ends it, if any."""
    if ending in rule.CONTRADICTIONS:
        return _on_contradiction(evidence, ending)
    if ending is EndReason.STEP_TIMEOUT:
        return stalls.no_progress(evidence)._replace(detail=Detail.NO_COLLECTIVE)
    if ending is EndReason.PROGRESS_TIMEOUT and any(r.condition.is_busy for r in evidence.live):
        return stalls.no_progress(evidence)
    return find_parting.refined(stalls.explain(evidence), evidence)


def on_failure(evidence: Evidence, before: Evidence | None = None) -> Verdict:
    """Explain a job in which a rank has failed. `before` is as in `failures.explain`."""
    verdict = timeouts.at_present_line(failures.explain(evidence, before), evidence)
    if verdict.timed_out and before:
        # The ranks that timed out are dead, so only the earlier snapshot has their calls.
        return find_parting.refined(verdict, before._replace(branches=evidence.branches))
    return find_parting.refined(verdict, evidence)


def on_misfit(evidence: Evidence) -> Verdict:
    """Explain a job that does not fit the way in which it was launched."""
    misfit = shapes.misfit(evidence)
    assert misfit
    verdict = blameless(misfit.cause, misfit.ranks, misfit.stack, detail=misfit.detail)
    return verdict._replace(outcome="refused", exit_code=REFUSED)


def _on_contradiction(evidence: Evidence, ending: EndReason) -> Verdict:
    """Explain a job in which judge/rule.py has proved that some call can never finish."""
    # Check for an exception first: a rank that waits in a `finally` is there because of it.
    verdict = stalls.raised_and_stuck(evidence)
    if ending is EndReason.RENDEZVOUS:
        verdict = verdict or joining.settings_differ(evidence) or joining.missing(evidence)
    verdict = verdict or collectives.explain(evidence) or stalls.explain(evidence)
    return find_parting.refined(verdict, evidence)._replace(proven=True, is_a_cycle=False)


def at_signal(evidence: Evidence, number: int, is_scheduled: bool) -> Verdict:
    """Explain what a job was doing when signal `number` asked it to stop.

    The verdict has a cause only if some rank had been waiting, idle or stopped for a while.
    `is_scheduled` means that the job runs under a scheduler, which has probably sent the signal.
    """
    # A rank is `helped` if its other threads or processes are working, or its GPU is.
    inactive = (
        rank for rank in evidence.having(WAITING, IDLE, STOPPED) if not rank.condition.helped
    )
    # Somebody who stops a script by hand needs no report on a short sleep.
    may_be_hung = is_scheduled or evidence.waiting
    limit = timings.STILL_AT_SIGNAL if may_be_hung else timings.NO_PROGRESS
    if not any(evidence.age(rank.last_working_at) >= limit for rank in inactive):
        verdict = Verdict()
    elif not any(rank.condition.is_busy for rank in evidence.live):
        verdict = on_stall(evidence, rule.contradiction(inputs.job_of(evidence)))
    elif evidence.waiting:
        verdict = stalls.no_progress(evidence)
    else:
        verdict = stalls.rank_stopped(evidence) or stalls.explain(evidence)
    return verdict._replace(outcome="interrupted", exit_code=128 + number)


def with_working_stacks(before: Evidence, described: Evidence) -> Evidence:
    """Return the earlier snapshot `before`, with the stacks and steps of its working ranks added.

    Those are read only on demand, so they come from the later snapshot `described`. The other ranks
    are left as they were, since they may have died in the meantime.
    """
    by_number = {rank.number: rank for rank in described.ranks}

    def with_details(rank: Rank) -> Rank:
        later = by_number.get(rank.number)
        if rank.state != WORKING or not later:
            return rank
        rank = rank._replace(step=later.step, steps_per_second=later.steps_per_second)
        # `left_from` is where a rank began to exit, or was last seen before it was killed.
        return rank.with_condition(stack=later.stack or later.condition.left_from)

    return before._replace(ranks=tuple(map(with_details, before.ranks)))
