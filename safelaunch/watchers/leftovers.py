"""What outlives a successful script. An upload is waited for; a monitor is named, and left."""

from __future__ import annotations

from functools import partial

from ..base import procfs, timings
from ..base.console import say
from ..base.procfs import command_of
from ..base.words import some
from ..judge.leftover_timer import LeftoverTimer
from ..judge.life import Usage
from ..observe import sockets, syscalls
from ..observe.probes import ASK_PROGRESS_AND_SOCKETS, Probes
from ..observe.usage import UsageCounter
from ..plan import Request
from ..process.children import of_the_job
from .termination import has_just_written


class Leftovers:
    def __init__(self, probes: Probes, request: Request) -> None:
        settings = request.settings
        self.loop, self.probes, self._usage = probes.loop, probes, UsageCounter()
        grace = settings.grace if "grace" in settings.given else timings.LEFTOVERS_MAY_IDLE
        stall = settings.stall_timeout or timings.LEFTOVERS_MAY_COMPUTE
        self._patience = LeftoverTimer(self.loop.now(), grace, stall)
        self._measured_at, self._is_announced, self._are_left = self.loop.now(), False, False

    async def are_done(self) -> bool:
        now = self.loop.now()
        pids = of_the_job()
        if self._are_left or now - self._measured_at < timings.SHORTEST_SAMPLE:
            return self._are_left
        self._measured_at = now
        await self.probes.ask(dict.fromkeys(self.probes.by_pid.values(), ASK_PROGRESS_AND_SOCKETS))
        facts = await self.loop.within(timings.SOURCE_ANSWERS, partial(self._measure, pids))
        names = some(map(command_of, pids), 5)
        if facts and self._patience.is_spent(now, *facts):
            self._are_left = True
            say(f"the script has finished, and has left running: {names}")
        elif self._patience.has_seen_work and not self._is_announced:
            self._is_announced = True
            say(f"waiting for {names}, still at work")
        return self._are_left

    def _measure(self, pids: list[int]) -> tuple[Usage, bool]:
        self._usage.count_traffic(pids, sockets.connections() or {}, store_ports=())
        threads = ((pid, thread) for pid in pids for thread in procfs.threads(pid))
        flushes = any(syscalls.of(*each).name == "sync" for each in threads)
        return self._usage.usage(pids, dict(self.probes.by_pid)), flushes or has_just_written(pids)
