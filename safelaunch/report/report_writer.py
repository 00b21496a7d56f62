"""Decide which events get report files, and in which folder.

`ReportWriter` is the first of the sinks to which reporter.py passes each event. A job that succeeds
leaves no report unless there is a reason to keep one, such as --run-dir or a restart. If a job does
not succeed, what was reported about an earlier stall is not lost.
"""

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
    """Writes the reports of one attempt (one start of the ranks)."""

    def __init__(self, loop: Loop, context: Context) -> None:
        self.loop = loop
        self.context = context
        self.folder = context.run.folder
        self._stall: Event | None = None  # the latest stall for which a report was written
        self._has_recovered = False  # The job has worked again since that stall.
        # Where the last report went. That is outside the run folder if it could not be written.
        self._written_to = ""

    async def take(self, event: Event) -> Event:
        """Write or remove a report as the event requires. Return the event, with any new report."""
        action = event.action
        if action == RECOVERED:
            self._has_recovered = True
        # `leads` is true only in the supervisor that reports for the whole job.
        if action in (RECOVERED, RESTART) or not event.leads:
            return event
        if not event.is_final or (action == SIGNALLED and self._is_a_new_stall(event)):
            self._stall = event
            self._has_recovered = False
            return await self._write(event, self.folder)
        if self._stall and event.verdict.outcome != "succeeded":
            folder = self._final_folder(event)
            if action == SIGNALLED or not self.context.needs_report(event):
                # This ending explains nothing itself, so the report stays about the stall.
                return await self._write(event._replace(earlier=self._stall), folder)
            if self._has_recovered:
                # The final report is about something else, and would overwrite that of the stall.
                await self._write(self._stall, os.path.join(folder, "warning"))
        if action == END and self._wants_final_report(event):
            return await self._write(event, self._final_folder(event))
        if action == END and self._written_to:
            # No final report is wanted, so the report of an earlier stall is removed too.
            remove_report = partial(remove, self._written_to, self.context.request.environ)
            await self.loop.within(timings.REPORT_WRITTEN, remove_report)
        return event

    def _is_a_new_stall(self, event: Event) -> bool:
        """Return whether a signal has found the job in a stall that has no report yet."""
        return bool(event.verdict.cause) and (not self._stall or self._has_recovered)

    def _wants_final_report(self, event: Event) -> bool:
        """Return whether the user asked for a run folder, or there is something to report."""
        request = self.context.request
        is_asked_for = request.settings.run_dir or request.settings.log_ranks
        was_restarted = event.next_plan or request.plan.attempt
        has_a_note = event.note and event.verdict.outcome == "interrupted"
        has_findings = self.context.warnings or self.context.needs_report(event)
        return bool(is_asked_for or was_restarted or has_a_note or has_findings)

    def _final_folder(self, event: Event) -> str:
        """Return the folder for this attempt's last report: a subfolder if a restart follows."""
        attempt = f"attempt-{self.context.request.plan.attempt}"
        return os.path.join(self.folder, attempt) if event.next_plan else self.folder

    async def _write(self, event: Event, folder: str) -> Event:
        """Write the event's report in a thread. Return the event with the report and its path."""
        report = self.context.report_for(event)
        if job := self.context.request.slurm_job:
            log_file = await self.loop.within(
                timings.FILE_ANSWERS, partial(controller.log_file, job)
            )
            report = report._replace(about={**report.about, "log_file": log_file or None})
        write_report = partial(write, folder, report, self.context.variables, self.folder)
        self._written_to = await self.loop.in_thread(write_report)
        path = os.path.join(self._written_to, "report.txt") if self._written_to else ""
        return event._replace(report=path, saved_report=report)
