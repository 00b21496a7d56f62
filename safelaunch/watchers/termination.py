"""How ranks are ended without cutting a checkpoint short."""

import os
import signal
import stat
import time
from contextlib import suppress
from functools import partial

from ..base import procfs, timings
from ..base.checkpoints import may_be_a_checkpoint
from ..base.loop import Loop
from ..base.procfs import descendants, descriptors
from ..judge.life import FLOORS
from ..model import WORKING
from ..observe.probes import ASK_TO_FLUSH
from ..observe.roster import LocalRank, Roster
from ..process import children


async def end_ranks(
    roster: Roster, targets: list[int], awaited: list[LocalRank], patience: float, grace: float
) -> None:
    """SIGTERM to the targets, `patience` for all to go, and `grace` for any that is writing."""
    loop = roster.loop
    live = roster.live
    await roster.probes.ask({rank.probe: ASK_TO_FLUSH for rank in live if rank.probe})
    if not patience:
        return

    def all_gone() -> bool:
        roster.refresh()
        return not any(rank.is_alive for rank in awaited)

    for rank in live:
        is_busy = rank.activity.state == WORKING or rank.activity.signs.is_helped
        would_die = not procfs.handles(rank.pid, signal.SIGTERM)
        if is_busy and would_die and await is_saving(loop, roster.family(rank)):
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
        if loop.now() > deadline or not (writes_much or await is_saving(loop, pids)):
            break


async def is_saving(loop: Loop, pids: list[int]) -> bool:
    return bool(await loop.within(timings.FILE_ANSWERS, partial(has_just_written, pids)))


async def until_saved(loop: Loop, pids: list[int], seconds: float) -> None:
    """Wait until those processes and their children have closed their checkpoints."""
    deadline = loop.now() + seconds
    saved_at = loop.now()
    while loop.now() < min(deadline, saved_at + timings.SAVE_PAUSES):
        await loop.sleep(timings.POLL_INTERVAL)
        if await is_saving(loop, [each for pid in pids for each in (pid, *descendants(pid))]):
            saved_at = loop.now()


def _written(pids: list[int]) -> int:
    return sum(procfs.io(pid).written for pid in pids)


def has_just_written(pids: list[int]) -> bool:
    """Logs do not count: they are written until the last moment, and lose little."""
    for pid in pids:
        for fd, path in descriptors(pid).items():
            link = f"/proc/{pid}/fd/{fd}"
            with suppress(OSError):
                # The link itself has the mode in which the file was opened.
                if (
                    fd > 2
                    and path[:1] == "/"
                    and may_be_a_checkpoint(path)
                    and os.lstat(link).st_mode & stat.S_IWUSR
                ):
                    status = os.stat(link)
                    if status.st_size and time.time() - status.st_mtime < timings.JUST_WRITTEN:
                        return True
    return False
