"""What outlives a successful script: an upload may finish, and a monitor may not stay."""

from __future__ import annotations

import signal
from functools import partial

from ..base import console, timings, words
from ..judge.leftovers import Patience
from ..model import Usage
from ..observe import syscalls
from ..observe.kernel import Kernel
from ..observe.probes import POLL, Probes
from ..observe.usage import Tally
from ..plan import Request
from ..process import children
from .ending import has_just_written


class Leftovers:
    def __init__(self, probes: Probes, request: Request) -> None:
        settings = request.settings
        self.loop, self.probes, self._tally = probes.loop, probes, Tally()
        grace = settings.grace if "grace" in settings.given else timings.LEFTOVERS_MAY_IDLE
        self._patience = Patience(self.loop.now(), grace, settings.stall_timeout)
        self._measured_at, self._said = self.loop.now(), False

    async def are_done(self) -> bool:
        now, pids = self.loop.now(), children.of_the_job()
        if now - self._measured_at < timings.HURRIED_TICK:
            return False
        self._measured_at = now
        await self.probes.ask(list(self.probes.by_pid.values()), POLL, timings.PROBE_ANSWERS)
        facts = await self.loop.within(timings.SOURCE_ANSWERS, partial(self._measure, pids))
        names = words.some(children.names(pids), 5)
        if not facts or not self._patience.is_spent(now, *facts):
            if self._patience.has_seen_work and not self._said:
                self._said = True
                console.say(f"waiting for {names}, still at work")
            return False
        how = "idle" if self._patience.is_idle(now) else "running, but saving nothing"
        console.say(f"ending what the script left {how}: {names}")
        children.send(pids, signal.SIGTERM)
        await self.loop.wait_for(lambda: not children.of_the_job(), timings.TERM_AFTER_STALL)
        return True

    def _measure(self, pids: list[int]) -> tuple[Usage, int, bool]:
        kernel, probes = Kernel(), dict(self.probes.by_pid)
        usage = self._tally.measure(kernel, pids, probes)
        tallies = (tally for probe in probes.values() for tally in probe.tallies.values())
        threads = ((pid, thread) for pid in pids for thread in kernel.threads(pid))
        flushes = any(syscalls.of(*each).name == "sync" for each in threads)
        is_saving = flushes or has_just_written(pids)
        return usage, self._tally.sent + sum(tally[0] for tally in tallies), is_saving
