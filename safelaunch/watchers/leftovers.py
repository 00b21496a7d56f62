"""Waits for the processes that are still running after a script has succeeded.

One that works, such as an upload, is waited for. One that idles, such as a monitor, is named and
left running. None is killed. watchers/local.py polls this, and the rule for how long to wait is in
judge/leftover_timer.py.
"""

from __future__ import annotations

from functools import partial

from ..base import procfs, timings
from ..base.console import say
from ..base.procfs import describe_command
from ..base.words import some
from ..judge.leftover_timer import LeftoverTimer
from ..judge.life import Usage
from ..observe import sockets, syscalls
from ..observe.probes import ASK_PROGRESS_AND_SOCKETS, Probes
from ..observe.usage import UsageCounter
from ..plan import Request
from ..process.children import job_pids
from .termination import has_just_written

_MAX_NAMED = 5  # processes in one message


class Leftovers:
    """Measures what the leftover processes do, and says when to stop waiting for them."""

    def __init__(self, probes: Probes, request: Request) -> None:
        settings = request.settings
        self.loop = probes.loop
        self.probes = probes
        self._usage = UsageCounter()
        may_idle = settings.grace if "grace" in settings.given else timings.LEFTOVERS_MAY_IDLE
        may_compute = settings.stall_timeout or timings.LEFTOVERS_MAY_COMPUTE
        self._timer = LeftoverTimer(self.loop.now(), may_idle, may_compute)
        self._measured_at = self.loop.now()
        self._has_announced_wait = False
        self._has_stopped_waiting = False

    async def are_done(self) -> bool:
        """Take one measurement if it is due, and return whether to stop waiting.

        The main task calls this at each sample. It waits only for the probes and for /proc.
        """
        now = self.loop.now()
        pids = job_pids()
        if self._has_stopped_waiting or now - self._measured_at < timings.SHORTEST_SAMPLE:
            return self._has_stopped_waiting
        self._measured_at = now
        await self.probes.ask(dict.fromkeys(self.probes.by_pid.values(), ASK_PROGRESS_AND_SOCKETS))
        measurement = await self.loop.within(timings.SOURCE_ANSWERS, partial(self._measure, pids))
        names = some(map(describe_command, pids), _MAX_NAMED)
        if measurement:
            usage, is_saving = measurement
            self._has_stopped_waiting = self._timer.is_spent(now, usage, is_saving)
        if self._has_stopped_waiting:
            say(f"the script has finished, and has left running: {names}")
        elif self._timer.has_seen_work and not self._has_announced_wait:
            self._has_announced_wait = True
            say(f"waiting for {names}, still at work")
        return self._has_stopped_waiting

    def _measure(self, pids: list[int]) -> tuple[Usage, bool]:
        """Return the processes' usage, and whether any is saving or syncing a file. This blocks."""
        self._usage.count_traffic(pids, sockets.connections() or {}, store_ports=())
        is_syncing = any(
            syscalls.of(pid, thread).name == "sync"
            for pid in pids
            for thread in procfs.threads(pid)
        )
        usage = self._usage.usage(pids, dict(self.probes.by_pid))
        return usage, is_syncing or has_just_written(pids)
