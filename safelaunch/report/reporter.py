"""Pass each event of a job, such as a stall or its end, to the sinks that report it.

The sinks are the report files, the terminal and the notifier. Each has a method `take`, which
returns the event for the next sink with whatever it has added. The files come first, so that the
other sinks can give their path.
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
    """The supervisor's entry point for reporting on one attempt (one start of the ranks)."""

    def __init__(self, loop: Loop, context: Context) -> None:
        self.host = context.request.machine.host
        self.warnings = context.warnings
        self._notifier = Notifier(loop, context)
        self.sinks = ReportWriter(loop, context), Terminal(context), self._notifier

    def warn(self, warning: JobWarning) -> None:
        """Print and send a warning, once in a run for each cause. Later reports include it."""
        if all(earlier.cause != warning.cause for earlier in self.warnings):
            self.warnings.append(warning)
            say("\n".join(text.warning_lines(warning)))
            self._notifier.warn(warning)

    def headline_for_peers(self, verdict: Verdict, evidence: Evidence) -> str:
        """Return the line that the job's other supervisors print, or "" if there is no cause.

        Only the leading supervisor writes the report, so this tells the others' logs where it is.
        """
        headline = text.headline(text.Report(verdict, evidence, summarise(verdict, evidence)))
        return safe(f"{headline} (the report is on {self.host})") if verdict.cause else ""

    async def publish(self, event: Event) -> None:
        """Pass the event to each sink in turn."""
        is_interrupted = event.verdict.outcome == "interrupted"
        if event.action == END and is_interrupted and event.leads:
            event = event._replace(note=_note_on_killed_workers(event.evidence))
        for sink in self.sinks:
            event = await sink.take(event)


def _note_on_killed_workers(evidence: Evidence) -> str:
    """Return a note if the signal that stopped the job also killed DataLoader workers."""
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
