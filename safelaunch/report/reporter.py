"""A run's name, and the sinks that hear of its events."""

from __future__ import annotations

from ..base.console import say
from ..base.loop import Loop
from ..model.events import Event, Sink
from ..model.evidence import Evidence
from ..plan.request import Request
from ..plan.variables import LEADER
from .sinks import ReportFiles, Terminal, late_debug_level


class Reporter:
    def __init__(self, loop: Loop, request: Request) -> None:
        self.files = ReportFiles(loop, request)
        self.sinks: list[Sink] = [self.files, Terminal(request)]
        self.run_id = request.common_id or self.files.name
        self._told_debug_level = False
        if LEADER in request.environ:
            self.adopt(request.environ["SAFELAUNCH_RUN_ID"])

    def adopt(self, leaders_id: str) -> None:
        if leaders_id:
            self.run_id = self.files.name = leaders_id

    async def publish(self, event: Event) -> None:
        for sink in self.sinks:
            event = await sink.take(event)

    def remark_on(self, evidence: Evidence) -> None:
        joins = (rank.condition.join for rank in evidence.ranks)
        if not self._told_debug_level and (
            join := next((j for j in joins if j and j.late_debug), None)
        ):
            self._told_debug_level = True
            say(late_debug_level(join))
