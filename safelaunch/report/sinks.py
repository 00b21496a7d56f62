"""Where events go: the report's files, and then the terminal.

A job that succeeds has nothing to be worded, so the modules that word are imported late.
"""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from signal import SIGINT, SIGPIPE
from typing import TYPE_CHECKING

from ..base import console, timings, words
from ..base.console import say
from ..base.loop import Loop
from ..judge import stacks
from ..model.events import Event
from ..model.evidence import LOST, Join
from ..model.verdict import END, NOTE, RECOVERED, RESTART, WARN, Decision, Outlook
from ..plan.request import Request
from ..plan.variables import HOW_TO_LINK

if TYPE_CHECKING:
    from .text import Account


class ReportFiles:
    def __init__(self, loop: Loop, request: Request) -> None:
        self.loop, self.request = loop, request
        self.name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getppid()}"
        self.variables: Mapping[str, str] = request.environ
        self._holds_a_warning = False

    @property
    def folder(self) -> str:
        return self.request.settings.run_dir or os.path.join("safelaunch-runs", self.name)

    async def take(self, event: Event) -> Event:
        if not self._keeps(event):
            ends_quietly = event.decision.action == END and not _is_news(event, self.request)
            if ends_quietly and self._holds_a_warning:
                from .files import remove

                await self.loop.within(timings.REPORT_WRITTEN, lambda: remove(self.folder))
            return event
        from .files import write

        self._holds_a_warning |= event.decision.action == WARN
        folder, account = self.folder, _account(event, self.request)
        if event.again:
            folder = os.path.join(folder, f"attempt-{event.attempt}")
        if await self.loop.in_thread(lambda: write(folder, account, self.variables)):
            return event._replace(report=os.path.join(folder, "report.txt"))
        return event

    def _keeps(self, event: Event) -> bool:
        decision, settings = event.decision, self.request.settings
        if decision.action == WARN:
            return decision.outlook is Outlook.ONLY_WARNS and not event.evidence.is_partial
        was_asked = settings.run_dir or settings.log_ranks or event.attempt or event.again
        is_wanted = bool(was_asked) or _is_news(event, self.request)
        return decision.action == END and event.leads and is_wanted


class Terminal:
    def __init__(self, request: Request) -> None:
        self.request = request

    async def take(self, event: Event) -> Event:
        action, verdict = event.decision.action, event.decision.verdict
        if action == RECOVERED:
            say("the job has recovered, and is working again")
        elif action == RESTART:
            if event.leads:
                most = self.request.settings.restarts
                say(f"starting the ranks again (restart {event.attempt} of {most})")
        elif action == NOTE:
            say(_note(event, _account(event, self.request).summary))
        elif action != END or _is_news(event, self.request):
            self._show(event)
        elif verdict.outcome == "interrupted" and verdict.detail:
            say(_account(event, self.request).summary)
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
    advice = advise(Case(verdict, evidence, command.typed, command.devices_words))
    is_warning = event.decision.action != END
    return Account(verdict, evidence, summarise(verdict, evidence), advice, is_warning)


def _is_news(event: Event, request: Request) -> bool:
    """A lone script's own traceback and exit code say it all, as under python."""
    verdict, ranks = event.decision.verdict, event.evidence.ranks
    if verdict.outcome != "failed" or not verdict.cause or len(ranks) != 1:
        return bool(verdict.cause)
    status, joined = ranks[0].condition.code or 0, ranks[0].condition.join
    was_killed = status < 0 and -status not in (SIGINT, SIGPIPE)
    return bool(was_killed or joined or request.command.devices_words or request.fault)


def _note(event: Event, summary: str) -> str:
    decision = event.decision
    busy = (
        r.condition.stack for r in event.evidence.ranks if r.number in decision.verdict.culprits
    )
    frame = stacks.users_frame(next(busy, ()))
    place = f" (at {os.path.basename(frame.file)}:{frame.line})" if frame else ""
    ends = "; only --progress-timeout ends that" if decision.outlook else ""
    return f"note: for {words.duration(decision.seconds)}, {summary}{place}{ends}"


def _what_next(decision: Decision) -> str:
    if decision.outlook is Outlook.WILL_END:
        left = words.duration(decision.seconds)
        return f"Unless it recovers, the job is ended in {left} (--stall-timeout)."
    why = {
        Outlook.ONLY_WARNS: " (--on-stall warn)",
        Outlook.NOT_PROBED: " (--no-probe)",
        Outlook.NEEDS_A_TIMEOUT: "; set --stall-timeout to have it ended",
        Outlook.NOT_ALL_LINKED: ": some ranks' supervisors never linked with this one. To mend "
        f"that, {HOW_TO_LINK}",
    }
    return f"The job is left running{why[decision.outlook] if decision.outlook else ''}."


def late_debug_level(join: Join) -> str:
    late = f"the script set TORCH_DISTRIBUTED_DEBUG={join.late_debug} after importing torch"
    if join.debug == join.late_debug:
        return f"{late}; all ranks use {join.debug}, since those that it started inherit it"
    fix = f"--env TORCH_DISTRIBUTED_DEBUG={join.late_debug}"
    return f"{late}, which is too late; all ranks stay at {join.debug}. Use {fix}"
