"""The sink that keeps reports. A job that succeeds unasked leaves none; any other loses none."""

from __future__ import annotations

import os
from functools import partial

from ..base import timings
from ..base.loop import Loop
from ..model import END, RECOVERED, RESTART, SIGNALLED
from ..sites import controller
from .events import Context, Event
from .files import remove, write


class ReportWriter:
    def __init__(self, loop: Loop, context: Context) -> None:
        self.loop, self.context, self.folder = loop, context, context.run.folder
        self._stall: Event | None = None  # the latest that has been written
        self._has_recovered = False
        self._kept_in = ""  # another folder than the run's, if that cannot be written

    async def take(self, event: Event) -> Event:
        action = event.action
        if action == RECOVERED:
            self._has_recovered = True
        if action in (RECOVERED, RESTART) or not event.leads:
            return event
        if not event.is_final or (action == SIGNALLED and self._is_a_new_stall(event)):
            self._stall = event
            self._has_recovered = False
            return await self._write(event, self.folder)
        if self._stall and event.verdict.outcome != "succeeded":
            if action == SIGNALLED or not self.context.is_news(event):
                return await self._write(event._replace(earlier=self._stall), self._place(event))
            if self._has_recovered:
                await self._write(self._stall, os.path.join(self._place(event), "warning"))
        if action == END and self._is_wanted(event):
            return await self._write(event, self._place(event))
        if action == END and self._kept_in:
            environ = self.context.request.environ
            await self.loop.within(timings.REPORT_WRITTEN, partial(remove, self._kept_in, environ))
        return event

    def _is_a_new_stall(self, event: Event) -> bool:
        return bool(event.verdict.cause) and (not self._stall or self._has_recovered)

    def _is_wanted(self, event: Event) -> bool:
        request = self.context.request
        is_asked_for = request.settings.run_dir or request.settings.log_ranks
        was_restarted = event.next_plan or request.plan.attempt
        has_a_note = event.note and event.verdict.outcome == "interrupted"
        is_news = self.context.warnings or self.context.is_news(event)
        return bool(is_asked_for or was_restarted or has_a_note or is_news)

    def _place(self, event: Event) -> str:
        attempt = f"attempt-{self.context.request.plan.attempt}"
        return os.path.join(self.folder, attempt) if event.next_plan else self.folder

    async def _write(self, event: Event, folder: str) -> Event:
        account = self.context.account(event)
        if job := self.context.request.slurm_job:
            log_file = await self.loop.within(
                timings.FILE_ANSWERS, partial(controller.log_file, job)
            )
            account = account._replace(about={**account.about, "log_file": log_file or None})
        keep = partial(write, folder, account, self.context.variables, self.folder)
        self._kept_in = await self.loop.in_thread(keep)
        report = self._kept_in and os.path.join(self._kept_in, "report.txt")
        return event._replace(report=report, saved_report=account)
