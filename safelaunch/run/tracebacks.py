"""Which rank prints a traceback that several have. report.txt keeps every rank's error."""

import hashlib

from ..base import timings
from ..explain import failures
from ..link.messages import Claim
from ..observe.probes import NO, YES, Probe
from .cluster import ClusterView

# torchrun's own tracebacks, which only say that a rank has failed or that it was told to stop.
_OF_TORCHRUN = ("ChildFailedError", "SignalException")


class Tracebacks:
    def __init__(self, view: ClusterView):
        self.view, self.roster, self.link = view, view.watcher.roster, view.link
        self._first: dict[str, int] = {}  # the rank that has printed each, by its digest

    async def answer(self, probe: Probe, text: str) -> None:
        probe.channel.send(NO if await self._is_needless(probe, text) else YES)

    async def _is_needless(self, probe: Probe, text: str) -> bool:
        roster = self.roster
        logs = roster.probes.logs
        roster.refresh()
        error = probe.life.leaving and probe.life.leaving.error
        if roster.found and roster.top_is_launcher and error and error.type in _OF_TORCHRUN:
            return True
        number = next((rank.number for rank in roster.ranks if rank.probe is probe), None)
        # A script that has started the ranks may go on after they fail, and then no report follows.
        if (
            number is None
            or logs.is_hidden(number)
            or not (roster.top_is_rank or roster.top_is_launcher)
        ):
            return False
        data = text.encode(errors="replace")
        key = hashlib.sha256(data).hexdigest()
        if not failures.has_lost_its_peer(error) and await self._first_with(key, number) == number:
            return False
        logs.keep(number, data)
        return True

    async def _first_with(self, key: str, number: int) -> int:
        if (uplink := self.link.uplink) and uplink.is_linked and self.view.shares_fate:
            uplink.say(Claim(key, number))
            await self.view.loop.wait_for(lambda: key in uplink.claims, timings.TICK)
            return uplink.claims.get(key, number)
        return (self.link.hub.claims if self.link.hub else self._first).setdefault(key, number)
