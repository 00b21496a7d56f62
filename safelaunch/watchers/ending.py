"""How ranks are ended without cutting a checkpoint short."""

import os
import signal
import time
from collections.abc import Sequence
from functools import partial

from ..base import procfs, timings
from ..base.checkpoints import may_be_a_checkpoint
from ..judge.life import FLOORS
from ..model import WORKING
from ..observe.probes import FLUSH
from ..observe.roster import LocalRank, Roster
from ..process import children


async def end_ranks(
    roster: Roster, targets: list[int], awaited: list[LocalRank], patience: float, grace: float
) -> None:
    """SIGTERM to the targets, `patience` for all to go, and `grace` for any that is writing."""
    loop, live = roster.probes.loop, roster.live
    await roster.probes.ask({rank.probe: FLUSH for rank in live if rank.probe})
    if not patience:
        return

    async def is_saving(pids: Sequence[int]) -> bool:
        return bool(await loop.within(timings.FILE_ANSWERS, partial(has_just_written, pids)))

    def all_gone() -> bool:
        roster.refresh()
        return not any(rank.is_alive for rank in awaited)

    for rank in live:
        is_busy = rank.activity.state == WORKING or rank.activity.signs.is_helped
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


def has_just_written(pids: Sequence[int]) -> bool:
    """Logs do not count: they are written until the last moment, and lose little."""
    for pid in pids:
        for fd, path in procfs.descriptors(pid).items():
            is_a_file = fd > 2 and path.startswith("/") and may_be_a_checkpoint(path)
            if is_a_file and procfs.open_for_writing(pid, fd) and _is_fresh(f"/proc/{pid}/fd/{fd}"):
                return True
    return False


def _is_fresh(path: str) -> bool:
    try:
        status = os.stat(path)
        return status.st_size > 0 and time.time() - status.st_mtime < timings.JUST_WRITTEN
    except OSError:
        return False
