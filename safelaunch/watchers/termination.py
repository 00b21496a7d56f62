"""Ends ranks without cutting a checkpoint short, and detects that a checkpoint is being written.

watchers/local.py and watchers/leftovers.py use this. The coroutines run in their caller's task.

The roster lists which of this supervisor's processes are ranks.
"""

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

_LAST_STANDARD_FD = 2


async def end_ranks(
    roster: Roster, targets: list[int], awaited: list[LocalRank], kill_delay: float, grace: float
) -> None:
    """Send SIGTERM to `targets`, and wait for `awaited` to exit. The caller then sends SIGKILL.

    The wait is `kill_delay` seconds, or up to `grace` seconds while any rank goes on writing. A
    rank that SIGTERM would kill in the middle of a checkpoint does not get it. The ranks are first
    asked to flush their output, and if `kill_delay` is 0, that is all.
    """
    loop = roster.loop
    live = roster.live
    await roster.probes.ask({rank.probe: ASK_TO_FLUSH for rank in live if rank.probe})
    if not kill_delay:
        return

    def all_have_exited() -> bool:
        roster.refresh()
        return not any(rank.is_alive for rank in awaited)

    for rank in live:
        activity = rank.activity
        is_busy = activity.state == WORKING or activity.signs.is_helped
        would_die = not procfs.handles(rank.pid, signal.SIGTERM)
        if is_busy and would_die and await is_saving(loop, roster.family(rank)):
            # `top` is the process that was started as the rank, which may be a wrapper script.
            targets = [pid for pid in targets if pid not in (rank.pid, rank.top)]
    children.send(targets, signal.SIGTERM)
    children.send([rank.pid for rank in live], signal.SIGCONT)  # A stopped rank cannot act on it.
    deadline = loop.now() + grace
    # The last tick of `kill_delay` is spent in the loop below, which measures what is written.
    await loop.wait_for(all_have_exited, max(0, kill_delay - timings.TICK))
    while not all_have_exited():
        pids = [pid for rank in live if rank.is_alive for pid in roster.family(rank)]
        written_before = _bytes_written(pids)
        await loop.wait_for(all_have_exited, timings.TICK)
        writes_much = _bytes_written(pids) - written_before > FLOORS.written * timings.TICK
        if loop.now() > deadline or not (writes_much or await is_saving(loop, pids)):
            break


async def is_saving(loop: Loop, pids: list[int]) -> bool:
    """Wait for `has_just_written` in a thread. Return False on a timeout, as on a hung mount."""
    return bool(await loop.within(timings.FILE_ANSWERS, partial(has_just_written, pids)))


async def until_saved(loop: Loop, pids: list[int], seconds: float) -> None:
    """Wait up to `seconds` for these processes and their children to close their checkpoints.

    A signal is held back from them during this wait, so that it cannot cut a checkpoint short.
    """
    deadline = loop.now() + seconds
    last_saving_at = loop.now()
    while loop.now() < min(deadline, last_saving_at + timings.SAVE_PAUSES):
        await loop.sleep(timings.POLL_INTERVAL)
        with_children = [member for pid in pids for member in (pid, *descendants(pid))]
        if await is_saving(loop, with_children):
            last_saving_at = loop.now()


def _bytes_written(pids: list[int]) -> int:
    return sum(procfs.io(pid).written for pid in pids)


def has_just_written(pids: list[int]) -> bool:
    """Return whether any of these processes has a checkpoint open that it has just written to.

    Logs do not count: they are written until the last moment, and lose little. This blocks.
    """
    for pid in pids:
        for fd, path in descriptors(pid).items():
            with suppress(OSError):
                if _is_checkpoint_in_progress(pid, fd, path):
                    return True
    return False


def _is_checkpoint_in_progress(pid: int, fd: int, path: str) -> bool:
    """Return whether a file may be a checkpoint, is open for writing, and has just changed."""
    if fd <= _LAST_STANDARD_FD or not path.startswith("/") or not may_be_a_checkpoint(path):
        return False
    link = f"/proc/{pid}/fd/{fd}"
    # The permissions of the link itself show the mode in which the file was opened.
    if not os.lstat(link).st_mode & stat.S_IWUSR:
        return False
    file = os.stat(link)
    return file.st_size > 0 and time.time() - file.st_mtime < timings.JUST_WRITTEN
