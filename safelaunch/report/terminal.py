"""Print a job's events on standard error: a short report for a fault, or one line for the rest.

`Terminal` is one of the sinks to which reporter.py passes each event.
"""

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

_MOST_HOSTS = 8  # to name in one message


class Terminal:
    """Prints the events of one attempt (one start of the ranks)."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.request = context.request

    async def take(self, event: Event) -> Event:
        """Print what the user needs to know of the event. Return the event unchanged."""
        action = event.action
        if action == RECOVERED:
            say("the job has recovered, and is working again")
        elif action == RESTART:
            self._print_restart(event)
        elif action == NOTE:
            summary = self.context.report_for(event).summary
            say(_no_progress_note(event, summary, self.request.settings))
        elif action == SIGNALLED:
            self._print_signal(event)
        elif action == END and not self.context.needs_report(event):
            self._print_end_without_report(event)
        else:
            self._print_report(event)
        if event.excluded:
            say(f"requeueing the job, without {some(event.excluded, _MOST_HOSTS)}")
        return event

    def _print_restart(self, event: Event) -> None:
        plan = event.next_plan
        if plan and self.request.is_first_supervisor:
            where = f" on {some(plan.hosts, _MOST_HOSTS)}" if plan.hosts else ""
            say(f"starting the ranks again{where} (restart {plan.attempt} of {plan.restarts})")

    def _print_signal(self, event: Event) -> None:
        """Say what state the job was in when a signal asked it to stop."""
        verdict = event.verdict
        # `earlier` is the stall that was reported before the signal came, if there was one.
        if event.earlier and event.report:
            say(f"the report of the stall is kept: {event.report}")
        elif verdict.cause:
            self._print_report(event)
        elif self.request.slurm_job and verdict.exit_code == 128 + signal.SIGTERM:
            stopped_by = "the time limit" if verdict.is_at_time_limit else "SIGTERM"
            say(_where_it_was(event.evidence, stopped_by))

    def _print_end_without_report(self, event: Event) -> None:
        """Print the few lines, usually none, that an ending with no fault to explain needs."""
        verdict = event.verdict
        if has_quit_the_debugger(verdict):
            say(f"the debugger of rank {verdict.subjects[0].number} was quit, so the job has ended")
            return
        if verdict.outcome == "interrupted" and verdict.detail:  # We had to kill some ranks.
            without_stall = event._replace(earlier=None, saved_report=None)
            say(self.context.report_for(without_stall).summary)
        if event.note:
            say(f"note: {event.note}")
        if self.context.warnings and event.report:
            say(f"there was a warning about this run's weights; see {event.report}")

    def _print_report(self, event: Event) -> None:
        """Print the short report, with a last line on what happens next and where the rest is."""
        footer = "" if event.is_final else _what_next(event, self.request.settings)
        ranks_ended = len(event.evidence.live) - len(event.evidence.having(LOST))
        if event.action == END and ranks_ended:
            footer = f"Ended {count(ranks_ended, 'rank')}."
        if event.report:
            footer = f"{footer} Full stacks: {event.report}".strip()
        report = self.context.report_for(event)
        debug_log.log("reported: %s", headline(report))
        text = screen(report, footer, console.wants_colour(console.stderr.fd))
        console.stderr.write(b"\n" + text.encode())


def _where_it_was(evidence: Evidence, stopped_by: str) -> str:
    """Return one line for a job that is stopped while it works, as at Slurm's time limit."""
    parts = [f"{stopped_by} found the job working"]
    for rank in evidence.ranks:
        if frame := innermost_user_frame(rank.stack):
            parts.append(f"rank {rank.number} was at {name_of(frame)}")
            break
    if rate := pace_text.rate(slowness.of_job(evidence)):
        parts.append(f"pace: {rate}")
    return "; ".join(parts)


def _no_progress_note(event: Event, summary: str, settings: Settings) -> str:
    """Return the note on a job that is busy but does not advance, and is left running."""
    evidence = event.evidence
    lines = [f"note: for {duration(event.seconds)}, {summary}"]
    lines += ranks(evidence, event.verdict)
    footer = "The job is left running"
    has_no_limit = min(settings.progress_timeout, settings.step_timeout) == inf
    if has_no_limit and evidence.waiting:
        footer += "; only --progress-timeout or --step-timeout would end it"
    elif has_no_limit and any(rank.condition.phase is Phase.JOINED for rank in evidence.live):
        footer += "; only --step-timeout would end it"
    stacks = f" Full stacks: {event.report}" if event.report else ""
    return "\n".join([*lines, f"{footer}.{stacks}"])


def _what_next(event: Event, settings: Settings) -> str:
    """Return the end of a stall warning: when the job will be ended, or why it will not be."""
    seconds_left = event.seconds
    if seconds_left < inf:
        if event.verdict.is_a_cycle:
            unless = "Another thread or process may yet free it. If not"
        else:
            unless = "Unless it recovers"
        seconds_until_torch_timeout = timeouts.seconds_until_torch_timeout(event.evidence)
        # Name torch's timeout only if it comes clearly before ours.
        if 0 < seconds_until_torch_timeout < seconds_left - 2 * timings.TORCH_RAISES:
            return (
                f"{unless}, torch's own timeout ends it in {duration(seconds_until_torch_timeout)}."
            )
        return f"{unless}, the job is ended in {duration(seconds_left)} (--stall-timeout)."
    if settings.no_probe or settings.on_stall == "warn":
        option = "--no-probe" if settings.no_probe else "--on-stall warn"
        return f"The job is left running ({option})."
    if event.evidence.is_partial:
        return (
            "The job is left running: safelaunch cannot see all of its ranks. "
            f"To fix that, {HOW_TO_LINK}."
        )
    if any(rank.condition.gpu is Gpu.WORKS for rank in event.evidence.live):
        return "The job is left running, since a GPU shows work. That may be another job's."
    return "The job is left running."
