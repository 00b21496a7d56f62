"""The sink that speaks on standard error."""

from __future__ import annotations

import signal
from math import inf

from ..base import console, debug_log, timings
from ..base.console import say
from ..base.words import count, duration, some
from ..config.settings import Settings
from ..explain import slowness, timeouts
from ..model import END, LOST, NOTE, RECOVERED, RESTART, SIGNALLED, Evidence, Gpu, Phase
from ..model.stacks import innermost_user_frame, name_of
from ..plan import HOW_TO_LINK
from . import pace_text
from .events import Context, Event, has_quit_the_debugger
from .text import headline, ranks, screen


class Terminal:
    def __init__(self, context: Context) -> None:
        self.context = context

    async def take(self, event: Event) -> Event:
        action = event.action
        verdict = event.verdict
        if action == RECOVERED:
            say("the job has recovered, and is working again")
        elif action == RESTART:
            if self.context.request.is_first_supervisor and (plan := event.next_plan):
                where = f" on {some(plan.hosts, 8)}" if plan.hosts else ""
                say(f"starting the ranks again{where} (restart {plan.attempt} of {plan.restarts})")
        elif action == NOTE:
            say(_note(event, self.context.account(event).summary, self.context.request.settings))
        elif action == SIGNALLED:
            if event.earlier and event.report:
                say(f"the report of the stall is kept: {event.report}")
            elif verdict.cause:
                self._show(event)
            elif self.context.request.slurm_job and verdict.exit_code == 128 + signal.SIGTERM:
                what_came = "the time limit" if verdict.is_at_time_limit else "SIGTERM"
                say(_where_it_was(event.evidence, what_came))
        elif action != END or self.context.is_news(event):
            self._show(event)
        elif has_quit_the_debugger(verdict):
            say(f"the debugger of rank {verdict.subjects[0].number} was quit, so the job has ended")
        else:
            if verdict.outcome == "interrupted" and verdict.detail:
                without_stall = event._replace(earlier=None, saved_report=None)
                say(self.context.account(without_stall).summary)
            if event.note:
                say(f"note: {event.note}")
            if self.context.warnings and event.report:
                say(f"there was a warning about this run's weights; see {event.report}")
        if event.excluded:
            say(f"requeueing the job, without {some(event.excluded, 8)}")
        return event

    def _show(self, event: Event) -> None:
        foot = "" if event.is_final else _what_next(event, self.context.request.settings)
        ended = len(event.evidence.live) - len(event.evidence.having(LOST))
        if event.action == END and ended:
            foot = f"Ended {count(ended, 'rank')}."
        if event.report:
            foot = f"{foot} Full stacks: {event.report}".strip()
        account = self.context.account(event)
        debug_log.log("reported: %s", headline(account))
        text = screen(account, foot, console.wants_colour(2))
        console.stderr.write(b"\n" + text.encode())


def _where_it_was(evidence: Evidence, what_came: str) -> str:
    """Return one line for a job that is stopped while it works, as at Slurm's time limit."""
    parts = [f"{what_came} found the job working"]
    for rank in evidence.ranks:
        if line := innermost_user_frame(rank.stack):
            parts.append(f"rank {rank.number} was at {name_of(line)}")
            break
    if rate := pace_text.rate(slowness.of_job(evidence)):
        parts.append(f"pace: {rate}")
    return "; ".join(parts)


def _note(event: Event, summary: str, settings: Settings) -> str:
    evidence = event.evidence
    lines = [f"note: for {duration(event.seconds)}, {summary}"]
    lines += ranks(evidence, event.verdict)
    foot = "The job is left running"
    has_no_limit = min(settings.progress_timeout, settings.step_timeout) == inf
    if has_no_limit and evidence.waiting:
        foot += "; only --progress-timeout or --step-timeout would end it"
    elif has_no_limit and any(rank.condition.phase is Phase.JOINED for rank in evidence.live):
        foot += "; only --step-timeout would end it"
    stacks = f" Full stacks: {event.report}" if event.report else ""
    return "\n".join([*lines, f"{foot}.{stacks}"])


def _what_next(event: Event, settings: Settings) -> str:
    if (seconds := event.seconds) < inf:
        may = "A thread, a timer or a driver may yet free it. If not"
        unless = may if event.verdict.is_a_cycle else "Unless it recovers"
        torchs = timeouts.left_to_torch(event.evidence)
        if 0 < torchs < seconds - 2 * timings.TORCH_RAISES:
            return f"{unless}, torch's own timeout ends it in {duration(torchs)}."
        return f"{unless}, the job is ended in {duration(seconds)} (--stall-timeout)."
    if settings.no_probe or settings.on_stall == "warn":
        option = "--no-probe" if settings.no_probe else "--on-stall warn"
        return f"The job is left running ({option})."
    if event.evidence.is_partial:
        return (
            "The job is left running: some ranks' supervisors never linked with this one. "
            f"To mend that, {HOW_TO_LINK}."
        )
    if any(rank.condition.gpu is Gpu.WORKS for rank in event.evidence.live):
        return "The job is left running, since a GPU shows work. That may be another job's."
    return "The job is left running."
