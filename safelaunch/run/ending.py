"""Whom a signal is for, and how a group of ranks is ended."""

from __future__ import annotations

import os
import re
import signal
import time
from collections.abc import Sequence

from ..base import procfs, words
from ..base.console import say
from ..base.timeouts import within
from ..judge.activity import FLOORS, Meter
from ..model.evidence import WORKING
from ..observe.probes import FLUSH
from ..observe.roster import Member, Roster
from ..observe.sampler import Sampler
from ..observe.usage import Sockets, Tally
from ..process import children
from ..process.signals import STOPPING

_LOGS = r"\.(log|txt|out|err|csv|jsonl|wandb|lock|pid)$|tfevents|^/(dev|proc|sys|memfd:)"
_LEFTOVERS_MAY_IDLE = 5  # seconds


def addressees(roster: Roster, number: int, ours_to_relay: bool) -> list[int]:
    """The ranks, never their workers. A parent that passes a signal on gets it in their place."""
    pids = []
    for slot in roster.slots:
        below = roster.found.values() if roster.found else [slot]
        ranks = [member.pid for member in below if member.is_alive and member.pid != slot.top]
        top = [slot.top] if slot.ended_at is None else []
        if ours_to_relay:  # our torchrun would follow a signal with SIGKILL, however busy the ranks
            pids += ranks or top
        elif number not in STOPPING:
            pids += [pid for pid in (*ranks, *top) if procfs.handles(pid, number)] or top or ranks
        elif top and procfs.handles(slot.top, number) and _relays(slot, number):
            pids += top
        else:
            pids += ranks + top
    return pids


def _relays(slot: Member, number: int) -> bool:
    own = slot.process if slot.pid == slot.top else None
    if own and own.join:
        return bool(own.shape and own.shape.maker == "Trainer" and number == signal.SIGTERM)
    return bool(own) or number != signal.SIGINT  # a shell only holds SIGINT back


def end(
    sampler: Sampler,
    targets: Sequence[int],
    patience: float,
    grace: float,
    awaited: Sequence[Member],
) -> None:
    """SIGTERM to the targets, `patience` for all to go, and `grace` for any that is writing."""
    probes, loop = sampler.probes, sampler.probes.loop
    live = [member for member in sampler.roster.ranks if member.is_alive]
    probes.ask([member.process for member in live if member.process], FLUSH, 0.2)
    busy = [m for m in live if m.activity.state == WORKING or m.activity.helped]
    # SIGTERM would cut their files short.
    writers = [
        m for m in busy if not procfs.handles(m.pid, signal.SIGTERM) and _saves(sampler.family(m))
    ]
    spared = {pid for member in writers for pid in (member.pid, member.top)}
    children.send([pid for pid in targets if pid not in spared], signal.SIGTERM)
    children.send([member.pid for member in live], signal.SIGCONT)

    def all_gone() -> bool:
        sampler.roster.refresh()
        return not any(member.is_alive for member in awaited)

    deadline = loop.now() + grace
    loop.until(all_gone, max(0, patience - 1))
    while patience and not all_gone():
        pids = [pid for member in live if member.is_alive for pid in sampler.family(member)]
        before = _written(pids)
        loop.until(all_gone, 1)
        if loop.now() > deadline or not (_written(pids) - before > FLOORS.written or _saves(pids)):
            break


def _written(pids: Sequence[int]) -> int:
    return sum((procfs.io(pid) or procfs.Io()).written for pid in pids)


def _saves(pids: Sequence[int]) -> bool:
    """Has one of them just written to a file that is no log?"""

    def look() -> bool:
        for pid in pids:
            for fd, path in procfs.descriptors(pid).items():
                if fd > 2 and path.startswith("/") and not re.search(_LOGS, path):
                    if procfs.open_for_writing(pid, fd) and _is_fresh(f"/proc/{pid}/fd/{fd}"):
                        return True
        return False

    return bool(within(1, look))


def _is_fresh(path: str) -> bool:
    try:
        return os.path.getsize(path) > 0 and time.time() - os.path.getmtime(path) < 3
    except OSError:
        return False


class Leftovers:
    """What outlives a successful script may finish while it works."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self._tally, self._meter = sampler, Tally(), Meter()
        self._worked_at = self._measured_at = sampler.probes.loop.now()
        self._said = False

    def are_done(self) -> bool:
        if not (pids := children.alive()):
            return True
        now = self.sampler.probes.loop.now()
        if now - self._measured_at < 0.5:
            return False
        self._measured_at = now
        usage = self._tally.measure(pids, self.sampler.probe_threads(), Sockets())
        if self._meter.works(now, usage):
            self._worked_at = now
            if not self._said:
                say(f"waiting for {words.some(children.names(pids))}, still at work")
            self._said = True
        if now - self._worked_at < _LEFTOVERS_MAY_IDLE:
            return False
        say(f"ending what the script left idle: {words.some(children.names(pids), 5)}")
        children.send(pids, signal.SIGTERM)
        self.sampler.probes.loop.until(lambda: not children.alive(), 1)
        return True
