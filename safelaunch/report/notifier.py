"""The sink that tells a job's owner, by --notify and in Slurm's comment."""

from __future__ import annotations

import os
from signal import SIGINT

from ..base import timings, words
from ..base.console import safe, say
from ..base.loop import Loop
from ..base.procfs import is_alive
from ..model import END, RECOVERED, RESTART, SIGNALLED
from ..process import children
from . import courier, files, text
from .courier import Parcel
from .events import Context, Event


class Notifier:
    def __init__(self, loop: Loop, context: Context) -> None:
        self.loop, self.context = loop, context
        self._last, self._report = "", ""  # the last event that was told, and the latest report

    async def take(self, event: Event) -> Event:
        self._report = event.report or self._report
        action, verdict = event.decision.action, event.decision.verdict
        is_quiet_end = event.is_final and verdict.exit_code in (0, 128 + SIGINT)
        if action == RESTART or is_quiet_end or not event.leads:
            return event
        if action == SIGNALLED:
            self.loop.later(timings.ENDS_AFTER_SIGNAL, lambda: self._tell("ended", event))
        elif action == END:
            self._tell("restarted" if event.next_plan or event.excluded else "ended", event)
        elif action != RECOVERED:
            self._tell("stalled", event)
        elif self._last == "stalled":
            self._tell("recovered", event)
        return event

    def _tell(self, name: str, event: Event) -> None:
        request, is_repeated = self.context.request, name == self._last
        self._last = name
        if is_repeated or not (request.settings.notify or request.slurm_job):
            return
        report, run = os.path.abspath(self._report) if self._report else "", self.context.run.id
        if name == "recovered":
            headline, cause, comment = "the job has recovered, and is working again", "", name
            screen = whole = f"safelaunch: {headline}\n"
        else:
            account = self.context.account(event)
            headline, cause = safe(text.headline(account)), account.verdict.cause or ""
            screen, whole = text.screen(account), files.as_text(account)
            # Every user of the cluster can read the comment, so it has none of the job's own text.
            blamed = f" {words.ranks(culprits)}" if (culprits := account.verdict.culprits) else ""
            comment = cause and safe(f"{name} [{cause}]{blamed} {report}".strip())
        foot = safe(f"{name}: run {run} on {request.machine.host}. {report}".strip())
        parcel = Parcel(name, headline, f"{screen}\n{foot}\n", whole, run, cause, report)
        parcels = [parcel._replace(recipient=each) for each in request.settings.notify]
        if request.slurm_job and comment:
            parcels.append(
                Parcel(summary=comment, slurm_job=request.slurm_job, excluded=event.excluded)
            )
        courier.send(parcels)


async def deliver(loop: Loop) -> None:
    """Give the messages that are on their way a last few seconds."""

    def are_gone() -> bool:
        return not any(map(is_alive, children.couriers))

    deadline = loop.now() + timings.NOTICES_AT_EXIT
    while not are_gone() and loop.now() < deadline:
        await loop.sleep(timings.POLL)
    if not are_gone():
        say("a notification has not been sent in time, and is given up")
    children.couriers.clear()
