"""The sink that tells a job's owner, by --notify and in Slurm's comment."""

from __future__ import annotations

import os
import signal

from ..base import timings, words
from ..base.console import safe, say
from ..base.loop import Loop
from ..base.procfs import is_alive
from ..model import END, RECOVERED, RESTART, SIGNALLED, JobWarning
from ..process import children
from . import delivery, files, text
from .delivery import Notification
from .events import Context, Event


class Notifier:
    def __init__(self, loop: Loop, context: Context) -> None:
        self.loop = loop
        self.context = context
        self._last = ""  # the last event that was told
        self._report = ""  # the path of the latest report

    async def take(self, event: Event) -> Event:
        self._report = event.report or self._report
        action = event.action
        is_quiet_end = event.is_final and event.verdict.exit_code in (0, 128 + signal.SIGINT)
        if action == RESTART or is_quiet_end or not event.leads:
            return event
        ending = "restarted" if event.next_plan or event.excluded or event.requeues else "ended"
        if action == SIGNALLED:
            if not event.is_our_signal:
                self.loop.later(timings.ENDS_AFTER_SIGNAL, lambda: self._tell(ending, event))
        elif action == END:
            self._tell(ending, event)
        elif action != RECOVERED:
            self._tell("stalled", event)
        elif self._last == "stalled":
            self._tell("recovered", event)
        return event

    def warn(self, warning: JobWarning) -> None:
        request = self.context.request
        run = self.context.run.id
        lines = list(map(safe, text.warning_lines(warning)))
        foot = safe(f"warning: run {run} on {request.machine.host}.")
        screen = "\n".join([f"safelaunch: {lines[0]}", *lines[1:], "", foot, ""])
        notification = Notification(
            "warning", lines[0], screen, whole=screen, run=run, cause=warning.cause
        )
        delivery.send(notification, request.settings.notify)

    def _tell(self, name: str, event: Event) -> None:
        request = self.context.request
        is_repeated = name == self._last
        self._last = name
        if is_repeated or not (request.settings.notify or request.slurm_job):
            return
        report = os.path.abspath(self._report) if self._report else ""
        run = self.context.run.id
        if name == "recovered":
            headline, cause, comment = "the job has recovered, and is working again", "", name
            screen = whole = f"safelaunch: {headline}\n"
        else:
            account = self.context.account(event)
            headline = safe(text.headline(account))
            cause = account.verdict.cause or ""
            screen = text.screen(account)
            whole = files.as_text(account, {})
            # Every user of the cluster can read the comment, so it has none of the job's own text.
            blamed = f" {words.ranks(culprits)}" if (culprits := account.verdict.culprits) else ""
            comment = cause and safe(f"{name} [{cause}]{blamed} {report}".strip())
        foot = safe(f"{name}: run {run} on {request.machine.host}. {report}".strip())
        notification = Notification(
            name,
            headline,
            f"{screen}\n{foot}\n",
            whole,
            run,
            cause,
            report,
            comment=request.slurm_job and comment,
            slurm_job=request.slurm_job,
            excluded=event.excluded,
        )
        delivery.send(notification, request.settings.notify)


async def deliver(loop: Loop) -> None:
    """Give the messages that are on their way a last few seconds."""
    if not await loop.poll(
        lambda: not any(map(is_alive, children.notification_senders)), timings.NOTICES_AT_EXIT
    ):
        say("a notification has not been sent in time, and is given up")
    children.notification_senders.clear()
