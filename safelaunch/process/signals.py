"""Signals for the job, and whether the ranks have had them already.

A terminal, `killpg` and Slurm signal the ranks as well as us, and forwarding would deliver twice.
The sender's pid cannot tell `kill` from `killpg`. A witness can: the supervisor is in the ranks'
group and nobody aims at it, so a signal that reaches both it and the guard was sent to all.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from typing import NamedTuple

from ..base.loop import Loop, pipe

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
FROM_SLURM = 0x80  # a flag beside the number that the guard writes
NOBODY, OUR_GROUP, EVERYBODY = "nobody", "our process group", "everybody"
_GUARD, _WITNESS, _LEADER, _SLURM, _NO_OTHER = "guard", "witness", "leader", "slurm", "no other"
_SAME_SIGNAL_WITHIN = 4  # seconds between Slurm's signal here and the leader's word of it


def relayed() -> list[signal.Signals]:
    """Not those that we inherited ignored, as from nohup."""
    every = (*STOPPING, signal.SIGUSR1, signal.SIGUSR2)
    return [number for number in every if signal.getsignal(number) != signal.SIG_IGN]


class Arrival(NamedTuple):
    number: int
    reached: str  # who has had it, apart from us
    from_leader: bool = False


class Signals:
    def __init__(self, loop: Loop, from_guard: int, on_orphaned: Callable[[], object]) -> None:
        self.stopping = 0  # the first signal that asked the job to stop
        self.last_taken = 0
        self.on_child: Callable[[], object] = bool
        self._loop, self._from_guard, self._on_orphaned = loop, from_guard, on_orphaned
        self._heard: dict[int, tuple[float, set[str]]] = {}
        self._delivered: dict[int, tuple[float, bool]] = {}
        self._interrupts: list[float] = []
        self._wakeup, waker = pipe()
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        ours = [*relayed(), signal.SIGCHLD]
        for number in ours:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, ours)
        loop.watch(self._wakeup, self._read_own)
        loop.watch(from_guard, self._read_guard)

    def _read_own(self) -> None:
        numbers = set(os.read(self._wakeup, 4096))
        for number in numbers - {signal.SIGCHLD}:
            self._hear(number, _WITNESS)
        if signal.SIGCHLD in numbers:
            self.on_child()

    def _read_guard(self) -> None:
        if not (data := os.read(self._from_guard, 4096)):
            self._loop.forget(self._from_guard)
            self._on_orphaned()
        for byte in data:
            self._hear(byte & ~FROM_SLURM, _GUARD)
            if byte == signal.SIGINT:
                self._interrupts.append(self._loop.now())
            if byte & FROM_SLURM:
                self._hear(byte & ~FROM_SLURM, _SLURM)

    def from_leader(self, number: int, only_it_got_it: bool = False) -> None:
        self._hear(number, _LEADER)
        if only_it_got_it:  # no waiting, then: Lightning's handlers must begin close together
            self._hear(number, _NO_OTHER)

    def _hear(self, number: int, source: str) -> None:
        self._heard.setdefault(number, (self._loop.now(), set()))[1].add(source)
        if number in STOPPING and not self.stopping:
            self.stopping = number

    @property
    def insists(self) -> bool:
        """A second Ctrl-C, which the ranks have had a moment to act on."""
        return len(self._interrupts) > 1 and self._loop.now() - self._interrupts[1] > 1

    def forgive_interrupt(self) -> None:
        """A Ctrl-C that a debugger takes is not meant for the job."""
        self._interrupts.clear()
        self.stopping = 0 if self.stopping == signal.SIGINT else self.stopping

    @property
    def undecided(self) -> bool:
        return bool(self._heard)

    def take(self) -> list[Arrival]:
        """The signals whose other copies have had time to arrive."""
        now, arrivals, self.last_taken = self._loop.now(), [], 0
        for number, (first, sources) in list(self._heard.items()):
            if _NO_OTHER not in sources and now - first < (0.15 if _GUARD in sources else 1):
                continue
            del self._heard[number]
            reached = NOBODY
            if {_GUARD, _WITNESS} <= sources:
                reached = EVERYBODY if _SLURM in sources else OUR_GROUP
            earlier, was_leaders = self._delivered.pop(number, (-1e9, False))
            is_echo = was_leaders != (_LEADER in sources) and now - earlier < _SAME_SIGNAL_WITHIN
            if is_echo and _NO_OTHER not in sources:
                continue
            self.last_taken = number
            self._delivered[number] = now, _LEADER in sources
            arrivals.append(Arrival(number, reached, _LEADER in sources))
        return arrivals
