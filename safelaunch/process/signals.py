"""Signals for the job, and whether the ranks have had them already.

A terminal, `killpg` and Slurm signal the ranks as well as us, and forwarding would deliver twice.
The sender's pid cannot tell `kill` from `killpg`. A witness can: the supervisor is in the ranks'
group and nobody aims at it, so a signal that reaches both it and the guard was sent to all.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Awaitable, Callable
from math import inf
from typing import NamedTuple

from ..base import debug_log, timings, words
from ..base.loop import Loop, pipe
from ..base.types import Callback
from .children import CAUGHT, STOPPING
from .guard import FROM_SLURM, FROM_THE_JOB

# Which other processes have had a signal. The texts here and below are for the debug log.
NOBODY = "no rank"
OUR_GROUP = "our process group"
EVERYBODY = "every process"

# The ways in which we hear of a signal, and what is known of it.
VIA_GUARD = "it was sent to safelaunch"
DIRECTLY = "it was sent to the supervisor, as a signal to the whole process group is"
VIA_LEADER = "another supervisor of the job has passed it on"
SENT_BY_SLURM = "Slurm has sent it"
SENT_BY_THE_JOB = "one of the job's own processes has sent it"
NO_COPY_FOLLOWS = "it will not come by any other way"
TIME_LIMIT = "it is our own, for the time limit"


class Arrival(NamedTuple):
    number: int
    reached: str  # who has had it, apart from us
    from_leader: bool = False
    waits_for_saves: bool = False  # It is our own, and must not cut a checkpoint short.


class Arrivals:
    """Pairs up the ways in which one signal comes to us. It reads no clock."""

    def __init__(self) -> None:
        self.heard: dict[int, tuple[float, set[str]]] = {}  # by number: since when, and from whom
        self._delivered: dict[int, tuple[float, bool]] = {}

    def hear(self, number: int, source: str, now: float) -> None:
        self.heard.setdefault(number, (now, set()))[1].add(source)

    def take(self, now: float) -> list[Arrival]:
        """The signals whose twins have had time to arrive."""
        arrivals = []
        for number, (first, sources) in list(self.heard.items()):
            wait = (
                timings.WITNESS_HEARS
                if sources & {VIA_GUARD, SENT_BY_THE_JOB}
                else timings.GUARD_TELLS
            )
            if NO_COPY_FOLLOWS not in sources and now - first < wait:
                continue
            del self.heard[number]
            if {
                SENT_BY_THE_JOB,
                DIRECTLY,
            } <= sources:  # It is for its own group, as when it ends its helpers.
                continue
            reached = NOBODY
            from_leader = VIA_LEADER in sources
            if {VIA_GUARD, DIRECTLY} <= sources:
                reached = EVERYBODY if SENT_BY_SLURM in sources else OUR_GROUP
            # Slurm signals the leader too, which then tells us of what we have already had.
            earlier, was_leaders = self._delivered.pop(number, (-inf, False))
            is_echo = was_leaders != from_leader and now - earlier < timings.SIGNAL_ECHOES
            if not is_echo or NO_COPY_FOLLOWS in sources:
                self._delivered[number] = now, from_leader
                arrivals.append(Arrival(number, reached, from_leader, TIME_LIMIT in sources))
        return arrivals


class Signals:
    def __init__(self, loop: Loop, from_guard: int, on_orphaned: Callback) -> None:
        self.stopping = 0  # the first signal that asked the job to stop
        self.came_directly = False  # and not only by word of the leader, or of a peer
        self.ignored: set[int] = set()  # by every rank, so that they ask nothing
        self.on_child: Callback | None = None
        self._loop, self._from_guard, self._on_orphaned = loop, from_guard, on_orphaned
        self._arrivals = Arrivals()
        self._due = list[Arrival]()
        self._interrupts: list[float] = []
        self._user_signal_at = -inf
        self._wakeup, waker = pipe()
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        for number in CAUGHT:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, CAUGHT)
        loop.watch(self._wakeup, self._read_own)
        loop.watch(from_guard, self._read_guard)

    def _read_own(self) -> None:
        numbers = set(os.read(self._wakeup, 4096))
        for number in numbers - {signal.SIGCHLD}:
            self._hear(number, DIRECTLY)
        if signal.SIGCHLD in numbers and self.on_child:
            self.on_child()

    def _read_guard(self) -> None:
        if not (data := os.read(self._from_guard, 4096)):
            self._on_orphaned()
        for byte in data:
            number = byte % FROM_THE_JOB
            self._hear(number, SENT_BY_THE_JOB if byte & FROM_THE_JOB else VIA_GUARD)
            if (
                byte == signal.SIGINT and self.stopping
            ):  # One that every rank ignores does not count.
                self._interrupts.append(self._loop.now())
            if byte & FROM_SLURM:
                self._hear(number, SENT_BY_SLURM)

    def stop_after_saving(self, number: int) -> None:
        """Act as if the user had sent that signal, but let a rank finish its checkpoint first."""
        for source in (VIA_GUARD, TIME_LIMIT, NO_COPY_FOLLOWS):
            self._hear(number, source)

    @property
    def has_heard_user_signal(self) -> bool:
        return self._loop.now() - self._user_signal_at < timings.USER_SIGNAL_HOLDS

    def from_leader(
        self, number: int, only_it_got_it: bool = False, waits_for_saves: bool = False
    ) -> None:
        if waits_for_saves:
            self._hear(number, TIME_LIMIT)
        self._hear(number, VIA_LEADER)
        if only_it_got_it:  # We do not wait, then: Lightning's handlers must begin close together.
            self._hear(number, NO_COPY_FOLLOWS)

    def _hear(self, number: int, source: str) -> None:
        debug_log.log("%s: %s", words.signal_name(number), source)
        self._arrivals.hear(number, source, self._loop.now())
        if number in (signal.SIGUSR1, signal.SIGUSR2):
            self._user_signal_at = self._loop.now()
        if source in (VIA_GUARD, VIA_LEADER):  # Only the guard can tell who has sent it.
            self._stop(number)
            self.came_directly |= source == VIA_GUARD and number == self.stopping
        self._loop.hurry()

    def _stop(self, number: int) -> None:
        if number in STOPPING and number not in self.ignored and not self.stopping:
            debug_log.log("decision: %s stops the job", words.signal_name(number))
            self.stopping = number

    async def settle(self) -> None:
        """Ranks may have died of a signal of which we do not know yet whether it is a stop."""
        await self._loop.wait_for(
            lambda: self.stopping or not self._arrivals.heard.keys() & STOPPING
        )

    def is_stopping(self) -> bool:
        return bool(self.stopping)

    @property
    def insists(self) -> bool:
        """There has been a second Ctrl-C, and the ranks have had a moment to act on it."""
        again = self._interrupts[1:]
        return bool(again) and self._loop.now() - again[0] > timings.SECOND_CTRL_C_ACTS

    def forgive_interrupt(self) -> None:
        """A Ctrl-C that a debugger takes is not meant for the job."""
        self._interrupts.clear()
        self.stopping = 0 if self.stopping == signal.SIGINT else self.stopping

    @property
    def undecided(self) -> bool:
        """A signal has yet to be passed on, and may yet be forgiven."""
        return bool(self._due or self._arrivals.heard)

    async def relay(self, pass_on: Callable[[Arrival], Awaitable[None]]) -> None:
        """A task of its own, so that nothing that the supervisor waits for holds up a signal."""
        while await self._loop.wait_for(lambda: self.undecided):
            self._due += self._arrivals.take(self._loop.now())
            for arrival in self._due:
                name = words.signal_name(arrival.number)
                debug_log.log("passing on %s, which has so far reached %s", name, arrival.reached)
                self._stop(arrival.number)
            while self._due:
                await pass_on(self._due[0])
                del self._due[0]  # If that failed, the relay of a degraded supervisor tries again.
            if self._arrivals.heard:
                await self._loop.sleep(timings.POLL_INTERVAL)
            self._loop.hurry()
