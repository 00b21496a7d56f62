"""Takes each event to its sinks: the files first, so that the others can name them.

A sink's `take` gives the event for those that follow, with whatever it has added.
"""

from __future__ import annotations

import re

from ..base.console import safe
from ..base.loop import Loop
from ..model import END, Evidence, Verdict
from . import text
from .events import Context, Event
from .keeper import Keeper
from .notifier import Notifier
from .summary import summarise
from .terminal import Terminal


class Reporter:
    def __init__(self, loop: Loop, context: Context):
        self.host = context.request.machine.host
        self.sinks = Keeper(loop, context), Terminal(context), Notifier(loop, context)

    def headline_for_peers(self, verdict: Verdict, evidence: Evidence) -> str:
        headline = text.headline(text.Account(verdict, evidence, summarise(verdict, evidence)))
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
