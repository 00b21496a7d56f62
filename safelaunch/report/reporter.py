"""Takes each event to its sinks: the files first, so that the others can name them.

A sink's `take` gives the event for those that follow, with whatever it has added.
"""

from __future__ import annotations

import re

from ..base.console import safe, say
from ..base.loop import Loop
from ..model import END, Evidence, JobWarning, Verdict
from . import text
from .events import Context, Event
from .notifier import Notifier
from .report_writer import ReportWriter
from .summary import summarise
from .terminal import Terminal


class Reporter:
    def __init__(self, loop: Loop, context: Context) -> None:
        self.host = context.request.machine.host
        self.warnings = context.warnings
        self._notifier = Notifier(loop, context)
        self.sinks = ReportWriter(loop, context), Terminal(context), self._notifier

    def warn(self, warning: JobWarning) -> None:
        """Say and send a warning, once in a run for each cause. Later reports include it."""
        if all(earlier.cause != warning.cause for earlier in self.warnings):
            self.warnings.append(warning)
            say("\n".join(text.warning_lines(warning)))
            self._notifier.warn(warning)

    def headline_for_peers(self, verdict: Verdict, evidence: Evidence) -> str:
        headline = text.headline(text.Report(verdict, evidence, summarise(verdict, evidence)))
        return safe(f"{headline} (the report is on {self.host})") if verdict.cause else ""

    async def publish(self, event: Event) -> None:
        is_interrupted = event.verdict.outcome == "interrupted"
        if event.action == END and is_interrupted and event.leads:
            event = event._replace(note=_on_dead_workers(event.evidence))
        for sink in self.sinks:
            event = await sink.take(event)


def _on_dead_workers(evidence: Evidence) -> str:
    if not re.search(
        "DataLoader worker.*(signal: Terminated|exited unexpectedly)", evidence.errors
    ):
        return ""
    return (
        "the scheduler's SIGTERM also killed the DataLoader's workers, so the script failed and "
        "may not have saved. Give the DataLoader a worker_init_fn that calls "
        "signal.signal(SIGTERM, SIG_IGN). Or use #SBATCH --signal=B:TERM@120 with "
        "`exec safelaunch`, which signals only the ranks."
    )
