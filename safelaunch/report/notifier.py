"""Decide when to notify a job's owner, through --notify and the Slurm job's comment.

`Notifier` is one of the sinks to which reporter.py passes each event. delivery.py does the sending.
"""

from __future__ import annotations

import os
import signal

from ..base import timings, words
from ..base.console import safe, say
from ..base.loop import Loop
from ..base.procfs import is_alive
from ..model import END, RECOVERED, RESTART, SIGNALLED, JobWarning, Verdict
from ..process import children
from . import delivery, files, text
from .delivery import Notification
from .events import Context, Event

_EXIT_CODE_OF_CTRL_C = 128 + signal.SIGINT


class Notifier:
    """Sends a notification when the job stalls, recovers, restarts or ends badly."""

    def __init__(self, loop: Loop, context: Context) -> None:
        self.loop = loop
        self.context = context
        self._last_name = ""  # the name of the last notification, such as "stalled"
        self._report_path = ""  # the path of the latest report

    async def take(self, event: Event) -> Event:
        """Send the notification that the event calls for, if any. Return the event unchanged."""
        self._report_path = event.report or self._report_path
        action = event.action
        is_quiet_end = event.is_final and event.verdict.exit_code in (0, _EXIT_CODE_OF_CTRL_C)
        # `leads` is true only in the supervisor that reports for the whole job.
        if action == RESTART or is_quiet_end or not event.leads:
            return event
        # `next_plan` means a restart here; `excluded` (hosts) and `requeues` mean a Slurm requeue.
        ending = "restarted" if event.next_plan or event.excluded or event.requeues else "ended"
        if action == SIGNALLED:
            # SIGKILL may follow another sender's signal, and then the END event would never come.
            if not event.is_our_signal:
                self.loop.later(timings.NOTIFY_AFTER_SIGNAL, lambda: self._notify(ending, event))
        elif action == END:
            self._notify(ending, event)
        elif action == RECOVERED:
            if self._last_name == "stalled":
                self._notify("recovered", event)
        else:
            self._notify("stalled", event)
        return event

    def warn(self, warning: JobWarning) -> None:
        """Send a warning, such as one about NaN weights, to the --notify recipients."""
        request = self.context.request
        run = self.context.run.id
        headline, *details = map(safe, text.warning_lines(warning))
        footer = safe(f"warning: run {run} on {request.machine.host}.")
        screen = "\n".join([f"safelaunch: {headline}", *details, "", footer, ""])
        notification = Notification(
            "warning", headline, screen, whole=screen, run=run, cause=warning.cause
        )
        delivery.send(notification, request.settings.notify)

    def _notify(self, name: str, event: Event) -> None:
        """Send a notification such as "stalled", unless the last one had the same name."""
        request = self.context.request
        is_repeated = name == self._last_name
        self._last_name = name
        if is_repeated or not (request.settings.notify or request.slurm_job):
            return
        path = os.path.abspath(self._report_path) if self._report_path else ""
        run = self.context.run.id
        if name == "recovered":
            headline = "the job has recovered, and is working again"
            cause = ""
            screen = whole = f"safelaunch: {headline}\n"
            comment = name
        else:
            report = self.context.report_for(event)
            headline = safe(text.headline(report))
            cause = report.verdict.cause or ""
            screen = text.screen(report)
            whole = files.as_text(report, {})
            comment = _slurm_comment(name, report.verdict, path)
        footer = safe(f"{name}: run {run} on {request.machine.host}. {path}".strip())
        notification = Notification(
            event=name,
            summary=headline,
            screen=f"{screen}\n{footer}\n",
            whole=whole,
            run=run,
            cause=cause,
            report=path,
            comment=comment if request.slurm_job else "",
            slurm_job=request.slurm_job,
            excluded=event.excluded,
        )
        delivery.send(notification, request.settings.notify)


def _slurm_comment(name: str, verdict: Verdict, report_path: str) -> str:
    """Return the comment for the Slurm job, or "" if the verdict has no cause.

    Every user of the cluster can read the comment, so it holds none of the job's own text.
    """
    if not verdict.cause:
        return ""
    blamed = f" {words.ranks(verdict.culprits)}" if verdict.culprits else ""
    return safe(f"{name} [{verdict.cause}]{blamed} {report_path}".strip())


async def deliver(loop: Loop) -> None:
    """Wait a few seconds, before we exit, for the notifications that are still being sent."""

    def all_are_sent() -> bool:
        return not any(map(is_alive, children.notification_senders))

    if not await loop.poll(all_are_sent, timings.NOTIFICATIONS_AT_EXIT):
        say("a notification took too long to send, so it was dropped")
    children.notification_senders.clear()
