"""What a job's owner may want to hear of, and who takes it to them."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from .evidence import Evidence
from .verdict import Decision


class Event(NamedTuple):
    decision: Decision
    evidence: Evidence = Evidence(0, ())
    attempt: int = 0
    again: bool = False  # another attempt follows this one's end
    leads: bool = True  # this supervisor speaks for the whole job
    report: str = ""  # the path of report.txt, once a sink has written it


class Sink(Protocol):
    async def take(self, event: Event) -> Event:
        """Gives the event for the sinks that follow, with whatever this one has added."""
