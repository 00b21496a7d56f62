"""Takes each event to its sinks: the files first, so that the others can name them."""

from __future__ import annotations

import os
import re
from functools import partial

from ..base import procfs, timings
from ..base.loop import Loop
from ..model import END, Evidence
from ..plan import Request
from .events import Context, Event, Sink
from .keeper import Keeper
from .notifier import Notifier
from .terminal import Terminal

_MOST_BYTES = 1_000_000  # of a script


class Reporter:
    def __init__(self, loop: Loop, context: Context) -> None:
        self.loop, self.request = loop, context.request
        self.sinks: list[Sink] = [Keeper(loop, context), Terminal(context), Notifier(loop, context)]

    async def publish(self, event: Event) -> None:
        outcome = event.decision.verdict.outcome if event.decision.action == END else ""
        if outcome == "failed" and event.leads:
            read = partial(_on_pythonpath, self.request)
            event = event._replace(note=await self.loop.within(timings.FILE_ANSWERS, read) or "")
        elif outcome == "interrupted" and event.leads:
            event = event._replace(note=_on_dead_workers(event.evidence))
        for sink in self.sinks:
            event = await sink.take(event)


def _on_dead_workers(evidence: Evidence) -> str:
    errors = (rank.condition.error for rank in evidence.ranks)
    pattern = r"DataLoader worker.*(killed by signal: Terminated|exited unexpectedly)"
    if not any(error and re.search(pattern, error.text) for error in errors):
        return ""
    return (
        "the scheduler's SIGTERM also killed the DataLoader's workers, so the script failed and "
        "may not have saved. Give the DataLoader a worker_init_fn that calls "
        "signal.signal(signal.SIGTERM, signal.SIG_IGN). Or use #SBATCH --signal=B:TERM@120 with "
        "`exec safelaunch`, which signals only the ranks."
    )


def _on_pythonpath(request: Request) -> str:
    script, settings = request.arguments.target[0], request.settings
    if settings.no_probe or request.variable("PYTHONPATH") or not os.path.isfile(script):
        return ""
    if os.path.getsize(script) > _MOST_BYTES or b"PYTHONPATH" not in procfs.read(script):
        return ""
    return (
        "the script uses PYTHONPATH, which under safelaunch is never empty: it brings the probe. "
        "Set it with --env, or add to it where the script would set it only if unset."
    )
