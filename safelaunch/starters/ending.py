"""How ranks are ended without cutting a checkpoint short, and what outlives a script."""

import os
import re
import signal
import time
from collections.abc import Sequence
from functools import partial

from ..base import console, procfs, timings, words
from ..base.loop import Loop
from ..judge.activity import FLOORS, Meter
from ..model import WORKING
from ..observe.probes import FLUSH, Probes
from ..observe.proc_source import Sockets, Tally
from ..observe.roster import LocalRank, Roster
from ..process import children

_LOGS = r"\.(log|txt|out|err|csv|jsonl|wandb|lock|pid)$|tfevents|^/(dev|proc|sys|memfd:)"


async def end_ranks(
    roster: Roster, targets: list[int], awaited: list[LocalRank], patience: float, grace: float
) -> None:
    """SIGTERM to the targets, `patience` for all to go, and `grace` for any that is writing."""
    loop, live = roster.probes.loop, roster.live
    await roster.probes.ask([r.probe for r in live if r.probe], FLUSH, timings.PROBE_ANSWERS)
    if not patience:
        return

    async def is_saving(pids: Sequence[int]) -> bool:
        return bool(await loop.within(timings.FILE_ANSWERS, partial(_has_just_written, pids)))

    def all_gone() -> bool:
        roster.refresh()
        return not any(rank.is_alive for rank in awaited)

    for rank in live:
        is_busy = rank.activity.state == WORKING or rank.activity.helped
        would_die = not procfs.handles(rank.pid, signal.SIGTERM)
        if is_busy and would_die and await is_saving(roster.family(rank)):
            targets = [pid for pid in targets if pid not in (rank.pid, rank.top)]
    children.send(targets, signal.SIGTERM)
    children.send([rank.pid for rank in live], signal.SIGCONT)
    deadline = loop.now() + grace
    await loop.wait_for(all_gone, max(0, patience - timings.TICK))
    while not all_gone():
        pids = [pid for rank in live if rank.is_alive for pid in roster.family(rank)]
        before = _written(pids)
        await loop.wait_for(all_gone, timings.TICK)
        writes_much = _written(pids) - before > FLOORS.written * timings.TICK
        if loop.now() > deadline or not (writes_much or await is_saving(pids)):
            break


def _written(pids: Sequence[int]) -> int:
    return sum(procfs.io(pid).written for pid in pids)


def _has_just_written(pids: Sequence[int]) -> bool:
    """Logs do not count: they are written until the last moment, and lose little."""
    for pid in pids:
        for fd, path in procfs.descriptors(pid).items():
            is_a_file = fd > 2 and path.startswith("/") and not re.search(_LOGS, path)
            if is_a_file and procfs.open_for_writing(pid, fd) and _is_fresh(f"/proc/{pid}/fd/{fd}"):
                return True
    return False


def _is_fresh(path: str) -> bool:
    try:
        status = os.stat(path)
        return status.st_size > 0 and time.time() - status.st_mtime < timings.JUST_WRITTEN
    except OSError:
        return False


class Leftovers:
    """What outlives a successful script may finish while it works."""

    def __init__(self, loop: Loop, probes: Probes) -> None:
        self.loop, self.probes, self._tally, self._meter = loop, probes, Tally(), Meter()
        self._worked_at = self._measured_at = loop.now()
        self._said = False

    async def are_done(self) -> bool:
        now, pids = self.loop.now(), children.alive()
        if now - self._measured_at < timings.HURRIED_TICK:
            return False
        self._measured_at = now
        measure = partial(self._tally.measure, pids, self.probes.threads(), Sockets())
        if self._meter.works(now, await self.loop.in_thread(measure)):
            self._worked_at = now
            if not self._said:
                console.say(f"waiting for {words.some(children.names(pids))}, still at work")
            self._said = True
        if now - self._worked_at < timings.LEFTOVERS_MAY_IDLE:
            return False
        console.say(f"ending what the script left idle: {words.some(children.names(pids), 5)}")
        children.send(pids, signal.SIGTERM)
        await self.loop.wait_for(lambda: not children.alive(), timings.TERM_AFTER_STALL)
        return True
