"""What a job's owner hears of: events, and the sinks that take them to the files and the terminal.

A job that succeeds has nothing to be worded, so the modules that word are imported late.
"""

from __future__ import annotations

import os
from functools import partial
from signal import SIGINT, SIGPIPE
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ..base import console, timings, words
from ..base.console import say
from ..base.loop import Loop
from ..model import END, LOST, NOTE, RECOVERED, RESTART, WAITING, WARN, Decision, Evidence, Outlook
from ..plan import HOW_TO_LINK, Plan, Request
from ..sites.site import Environ

if TYPE_CHECKING:
    from .text import Account


_MOST_BYTES = 1_000_000  # of a script


class Event(NamedTuple):
    decision: Decision
    evidence: Evidence = Evidence(0, ())
    next_plan: Plan | None = None  # if another attempt follows this one
    leads: bool = True  # this supervisor speaks for the whole job
    note: str = ""  # on a difference from python or torchrun that may have caused this
    report: str = ""  # the path of report.txt, once a sink has written it


class Sink(Protocol):
    async def take(self, event: Event) -> Event:
        """Gives the event for the sinks that follow, with whatever this one has added."""


class ReportFiles:
    def __init__(self, loop: Loop, request: Request, folder: str, variables: Environ) -> None:
        self.loop, self.request, self.folder, self.variables = loop, request, folder, variables
        self._holds_a_warning = False

    async def take(self, event: Event) -> Event:
        if not self._keeps(event):
            ends_quietly = event.decision.action == END and not _is_news(event, self.request)
            if ends_quietly and self._holds_a_warning:
                from .files import remove

                await self.loop.within(timings.REPORT_WRITTEN, lambda: remove(self.folder))
            return event
        from .files import write

        self._holds_a_warning |= event.decision.action != END
        folder, account = self.folder, _account(event, self.request)
        if event.next_plan:
            folder = os.path.join(folder, f"attempt-{self.request.plan.attempt}")
        if await self.loop.in_thread(lambda: write(folder, account, self.variables)):
            return event._replace(report=os.path.join(folder, "report.txt"))
        return event

    def _keeps(self, event: Event) -> bool:
        decision, settings = event.decision, self.request.settings
        if decision.action == NOTE:
            return event.leads
        if decision.action == WARN:
            return decision.outlook is Outlook.ONLY_WARNS and not event.evidence.is_partial
        was_restarted = event.next_plan or self.request.plan.attempt
        is_wanted = settings.run_dir or settings.log_ranks or was_restarted
        is_the_end = decision.action == END and event.leads
        return is_the_end and (bool(is_wanted) or _is_news(event, self.request))


class Terminal:
    def __init__(self, request: Request) -> None:
        self.request = request

    async def take(self, event: Event) -> Event:
        action, verdict = event.decision.action, event.decision.verdict
        if action == RECOVERED:
            say("the job has recovered, and is working again")
        elif action == RESTART:
            if self.request.speaks and (plan := event.next_plan):
                say(f"starting the ranks again (restart {plan.attempt} of {plan.restarts})")
        elif action == NOTE:
            say(_note(event, _account(event, self.request).summary))
        elif action != END or _is_news(event, self.request):
            self._show(event)
        elif verdict.outcome == "interrupted" and verdict.detail:
            say(_account(event, self.request).summary)
        elif event.note:
            say(f"note: {event.note}")
        return event

    def _show(self, event: Event) -> None:
        from .text import screen

        if event.decision.action != END:
            foot = _what_next(event.decision)
        else:
            ended = len(event.evidence.live) - len(event.evidence.having(LOST))
            foot = f"Ended {words.count(ended, 'rank')}." if ended else ""
        if event.report:
            foot = f"{foot} Full stacks: {event.report}".strip()
        text = screen(_account(event, self.request), foot, console.wants_colour(2))
        console.stderr.write(b"\n" + text.encode())


def _account(event: Event, request: Request) -> Account:
    from .advice import Case, advise
    from .summary import summarise
    from .text import Account

    verdict, evidence, command = event.decision.verdict, event.evidence, request.command
    is_warning = event.decision.action != END
    advice = advise(Case(verdict, evidence, command.typed, command.devices_words, is_warning))
    advice = advice._replace(note=f"{advice.note} {event.note}".strip())
    return Account(verdict, evidence, summarise(verdict, evidence), advice, is_warning)


def _on_pythonpath(request: Request) -> str:
    script, settings = request.arguments.target[0], request.settings
    if settings.no_probe or request.variable("PYTHONPATH") or not os.path.isfile(script):
        return ""
    with open(script, "rb") as file:
        if b"PYTHONPATH" not in file.read(_MOST_BYTES):
            return ""
    return (
        "the script uses PYTHONPATH, which under safelaunch is never empty: it brings the probe. "
        "Set it with --env, or add to it where the script would set it only if unset."
    )


def _is_news(event: Event, request: Request) -> bool:
    """A lone script's own traceback and exit code say it all, as under python."""
    verdict, ranks = event.decision.verdict, event.evidence.ranks
    if verdict.outcome != "failed" or not verdict.cause or len(ranks) != 1:
        return bool(verdict.cause)
    status, joined = ranks[0].condition.code or 0, ranks[0].condition.join
    was_killed = status < 0 and -status not in (SIGINT, SIGPIPE)
    return bool(was_killed or joined or request.command.devices_words or request.fault)


def _note(event: Event, summary: str) -> str:
    from .text import ranks

    decision, evidence = event.decision, event.evidence
    lines = [f"note: for {words.duration(decision.seconds)}, {summary}"]
    lines += ranks(evidence, decision.verdict)
    foot = "The job is left running"
    if decision.outlook and evidence.having(WAITING):
        foot += "; only --progress-timeout or --step-timeout would end it"
    elif decision.outlook and any(rank.condition.join for rank in evidence.live):
        foot += "; only --step-timeout would end it"
    stacks = f" Full stacks: {event.report}" if event.report else ""
    return "\n".join([*lines, f"{foot}.{stacks}"])


def _what_next(decision: Decision) -> str:
    if decision.outlook is Outlook.WILL_END:
        left = words.duration(decision.seconds)
        return f"Unless it recovers, the job is ended in {left} (--stall-timeout)."
    if decision.outlook is Outlook.WILL_END_LATER:
        left = words.duration(decision.seconds)
        why = "Something outside the job, or a timer, may yet wake it."
        return f"{why} If not, it is ended in {left}; set --stall-timeout to choose that time."
    if decision.outlook is Outlook.NOT_ALL_LINKED:
        why = "some ranks' supervisors never linked with this one"
        return f"The job is left running: {why}. To mend that, {HOW_TO_LINK}."
    if decision.outlook is Outlook.NEEDS_A_TIMEOUT:
        return "The job is left running; set --stall-timeout to have it ended."
    option = "--no-probe" if decision.outlook is Outlook.NOT_PROBED else "--on-stall warn"
    return f"The job is left running ({option})."


class Reporter:
    def __init__(self, loop: Loop, request: Request, folder: str, variables: Environ) -> None:
        self.sinks: list[Sink] = [ReportFiles(loop, request, folder, variables), Terminal(request)]
        self.loop, self.request = loop, request

    async def publish(self, event: Event) -> None:
        if event.decision.verdict.outcome == "failed" and event.leads:
            note = await self.loop.within(
                timings.FILE_ANSWERS, partial(_on_pythonpath, self.request)
            )
            event = event._replace(note=note or "")
        for sink in self.sinks:
            event = await sink.take(event)
