"""Receive the signals for the job, and work out whether the ranks have had them already.

safelaunch runs as two processes. The guard is the one that the user started, and its child, the
supervisor, watches the ranks. This module runs in the supervisor. In a job with several
supervisors, the leader is the one that decides for the job, and the others are its peers.

A signal that is sent only to safelaunch must be forwarded to the ranks. But a terminal, `killpg`
and Slurm signal the ranks as well, and to forward their signals would deliver them twice. The
sender's pid does not show whether it used `kill` or `killpg`. The supervisor itself does: it is in
the ranks' process group, and nobody signals it on purpose. So a signal that reaches both the guard
and the supervisor was sent to the whole group.

One signal can therefore come by up to three routes: from the guard through a pipe (see guard.py),
directly, and in a message from the leader. `Arrivals` merges these into one `Arrival`, and
`Signals.relay` hands that to the code that forwards it.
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
from .guard import FROM_SLURM, FROM_THE_JOB, SIGNAL_NUMBER_MASK

# The values of `Arrival.reached`. The texts here and below appear in the debug log.
NOBODY = "no rank"
OUR_GROUP = "our process group"
EVERYBODY = "every process"

# The "sources" of a signal: the routes by which it has come, and what else is known about it.
VIA_GUARD = "it was sent to safelaunch"
DIRECTLY = "it came straight to the supervisor, probably sent to the whole Unix process group"
VIA_LEADER = "another supervisor of the job has passed it on"
SENT_BY_SLURM = "Slurm has sent it"
SENT_BY_THE_JOB = "one of the job's own processes has sent it"
NO_COPY_FOLLOWS = "it will not come by any other way"
TIME_LIMIT = "it is our own, for the time limit"

_READ_SIZE = 4096


class Arrival(NamedTuple):
    """One signal that is ready to be forwarded."""

    number: int
    reached: str  # which other processes have had it already: NOBODY, OUR_GROUP or EVERYBODY
    from_leader: bool = False  # whether another supervisor has passed it on to this one
    # True for safelaunch's own signal before the time limit, which must not interrupt a checkpoint.
    waits_for_saves: bool = False


class _Pending(NamedTuple):
    """A signal that has come by one route, and may still come by another."""

    first_seen_at: float
    sources: set[str]

    def is_complete(self, now: float) -> bool:
        """Return whether the signal has had enough time to come by its other routes."""
        if NO_COPY_FOLLOWS in self.sources:
            return True
        has_reached_guard = VIA_GUARD in self.sources or SENT_BY_THE_JOB in self.sources
        wait = (
            timings.WAIT_FOR_DIRECT_SIGNAL if has_reached_guard else timings.WAIT_FOR_GUARDS_SIGNAL
        )
        return now - self.first_seen_at >= wait

    def as_arrival(self, number: int) -> Arrival:
        """Conclude from the sources which other processes have had the signal."""
        if VIA_GUARD in self.sources and DIRECTLY in self.sources:
            # Slurm signals every process of a step, whatever its process group.
            reached = EVERYBODY if SENT_BY_SLURM in self.sources else OUR_GROUP
        else:
            reached = NOBODY
        return Arrival(
            number,
            reached,
            from_leader=VIA_LEADER in self.sources,
            waits_for_saves=TIME_LIMIT in self.sources,
        )


class Arrivals:
    """Merges the routes by which one signal comes. It reads no clock: callers pass the time."""

    def __init__(self) -> None:
        self.pending: dict[int, _Pending] = {}  # by the signal's number
        # By the signal's number: when `take` last returned it, and whether it was from the leader.
        self._last_taken: dict[int, tuple[float, bool]] = {}

    def hear(self, number: int, source: str, now: float) -> None:
        """Record one source of a signal."""
        pending = self.pending.setdefault(number, _Pending(now, set()))
        pending.sources.add(source)

    def take(self, now: float) -> list[Arrival]:
        """Remove the signals that have had time to come by all routes. Return those to forward."""
        arrivals = []
        for number, pending in list(self.pending.items()):
            if not pending.is_complete(now):
                continue
            del self.pending[number]
            if SENT_BY_THE_JOB in pending.sources and DIRECTLY in pending.sources:
                # The script has signalled its own process group, for example to end its helper
                # processes. That signal is not meant for safelaunch.
                continue
            arrival = pending.as_arrival(number)
            # Slurm signals the leader too, which then passes on a signal that we have had
            # ourselves. Whichever of the two comes second is an echo, and is dropped.
            taken_at, was_from_leader = self._last_taken.pop(number, (-inf, False))
            is_recent = now - taken_at < timings.SIGNAL_ECHOES
            is_echo = is_recent and was_from_leader != arrival.from_leader
            if not is_echo or NO_COPY_FOLLOWS in pending.sources:
                self._last_taken[number] = now, arrival.from_leader
                arrivals.append(arrival)
        return arrivals


class Signals:
    """Receives the supervisor's signals, and tracks whether one has asked the job to stop."""

    def __init__(self, loop: Loop, from_guard: int, on_orphaned: Callback) -> None:
        """Install the signal handlers, and start to read the guard's pipe, `from_guard`.

        `on_orphaned` is called if that pipe closes, which means that the guard has died.
        """
        self.stopping = 0  # the number of the first signal that asked the job to stop; 0 if none
        # Whether our own guard got that signal, rather than only another supervisor passing it on.
        self.stop_came_via_guard = False
        # The signals that every rank ignores. These do not stop the job.
        self.ignored: set[int] = set()
        self.on_child: Callback | None = None  # called after SIGCHLD
        self._loop = loop
        self._from_guard = from_guard
        self._on_orphaned = on_orphaned
        self._arrivals = Arrivals()
        self._to_forward: list[Arrival] = []
        self._ctrl_c_times: list[float] = []  # of each SIGINT that counts towards a second Ctrl-C
        self._user_signal_at = -inf  # when SIGUSR1 or SIGUSR2 last came
        # Python writes the number of each caught signal to this pipe, which wakes the event loop.
        # So the handlers themselves have nothing to do.
        self._wakeup_pipe, wakeup_write_end = pipe()
        signal.set_wakeup_fd(wakeup_write_end, warn_on_full_buffer=False)
        for number in CAUGHT:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, CAUGHT)  # The guard blocked them for the fork.
        loop.watch(self._wakeup_pipe, self._read_own_signals)
        loop.watch(from_guard, self._read_guard_signals)

    def _read_own_signals(self) -> None:
        """Handle the signals that the supervisor itself has received."""
        numbers = set(os.read(self._wakeup_pipe, _READ_SIZE))
        for number in numbers - {signal.SIGCHLD}:
            self._record(number, DIRECTLY)
        if signal.SIGCHLD in numbers and self.on_child:
            self.on_child()

    def _read_guard_signals(self) -> None:
        """Handle the signals that the guard has received, or the guard's death."""
        data = os.read(self._from_guard, _READ_SIZE)
        if not data:
            self._on_orphaned()
        for byte in data:
            number = byte & SIGNAL_NUMBER_MASK
            is_from_the_job = bool(byte & FROM_THE_JOB)
            is_from_slurm = bool(byte & FROM_SLURM)
            self._record(number, SENT_BY_THE_JOB if is_from_the_job else VIA_GUARD)
            is_ctrl_c = number == signal.SIGINT and not is_from_the_job and not is_from_slurm
            # A Ctrl-C that every rank ignores leaves `stopping` at 0, and so is not counted.
            if is_ctrl_c and self.stopping:
                self._ctrl_c_times.append(self._loop.now())
            if is_from_slurm:
                self._record(number, SENT_BY_SLURM)

    def stop_after_saving(self, number: int) -> None:
        """Act as if the user had sent that signal, but let a rank finish its checkpoint first.

        This is how the job is stopped shortly before Slurm's time limit.
        """
        for source in (VIA_GUARD, TIME_LIMIT, NO_COPY_FOLLOWS):
            self._record(number, source)

    @property
    def has_heard_user_signal(self) -> bool:
        """Whether SIGUSR1 or SIGUSR2 came recently, so that the script may be saving by itself.

        Such a script is not sent our SIGTERM when Slurm's time limit is near.
        """
        return self._loop.now() - self._user_signal_at < timings.USER_SIGNAL_HOLDS

    def from_leader(
        self, number: int, only_it_got_it: bool = False, waits_for_saves: bool = False
    ) -> None:
        """Record a signal that another supervisor, usually the leader, has passed on.

        `only_it_got_it` means that the signal was sent to the leader alone, and so will not come by
        another route. For `waits_for_saves`, see `Arrival`.
        """
        if waits_for_saves:
            self._record(number, TIME_LIMIT)
        self._record(number, VIA_LEADER)
        if only_it_got_it:
            # Forward it without waiting: Lightning's handlers must begin close together in time.
            self._record(number, NO_COPY_FOLLOWS)

    def _record(self, number: int, source: str) -> None:
        """Record one source of a signal, and start to stop the job if the signal asks for that."""
        debug_log.log("%s: %s", words.signal_name(number), source)
        self._arrivals.hear(number, source, self._loop.now())
        if number in (signal.SIGUSR1, signal.SIGUSR2):
            self._user_signal_at = self._loop.now()
        # A signal that came DIRECTLY does not stop the job yet. It may be from the job's own
        # processes, and only the guard can find out who sent it.
        if source in (VIA_GUARD, VIA_LEADER):
            self._stop_if_asked(number)
            if source == VIA_GUARD and number == self.stopping:
                self.stop_came_via_guard = True
        self._loop.hurry()

    def _stop_if_asked(self, number: int) -> None:
        """Set `stopping`, if this is the first signal that asks the job to stop."""
        if number in STOPPING and number not in self.ignored and not self.stopping:
            debug_log.log("decision: %s stops the job", words.signal_name(number))
            self.stopping = number

    async def settle(self) -> None:
        """Wait until it is known whether any signal that has just come stops the job.

        The ranks may have died of that signal already, which must not be taken for a failure.
        """

        def is_known() -> bool:
            is_pending = any(number in STOPPING for number in self._arrivals.pending)
            return self.is_stopping() or not is_pending

        await self._loop.wait_for(is_known)

    def is_stopping(self) -> bool:
        """Return whether a signal has asked the job to stop."""
        return bool(self.stopping)

    @property
    def has_second_ctrl_c(self) -> bool:
        """Whether there has been a second Ctrl-C, and the ranks have had a moment to act on it.

        After the first, ranks that keep working may take their time. The second ends the job.
        """
        if len(self._ctrl_c_times) < 2:
            return False
        return self._loop.now() - self._ctrl_c_times[1] > timings.SECOND_CTRL_C_ACTS

    def cancel_ctrl_c(self) -> None:
        """Cancel a stop by Ctrl-C. When a rank is in a debugger, Ctrl-C is meant for that."""
        self._ctrl_c_times.clear()
        if self.stopping == signal.SIGINT:
            self.stopping = 0

    @property
    def has_pending_signal(self) -> bool:
        """Whether a signal has yet to be forwarded. Until then, its stop may still be cancelled."""
        return bool(self._to_forward or self._arrivals.pending)

    async def relay(self, pass_on: Callable[[Arrival], Awaitable[None]]) -> None:
        """Call `pass_on` for each signal that is ready to be forwarded, until cancelled.

        This runs as a task of its own, so that nothing else that the supervisor waits for can delay
        a signal.
        """
        while await self._loop.wait_for(lambda: self.has_pending_signal):
            self._to_forward += self._arrivals.take(self._loop.now())
            for arrival in self._to_forward:
                name = words.signal_name(arrival.number)
                debug_log.log("passing on %s, which has so far reached %s", name, arrival.reached)
                self._stop_if_asked(arrival.number)
            while self._to_forward:
                # Remove the signal only afterwards. If `pass_on` raises, the supervisor falls back
                # to a simpler mode and starts a new relay, which then tries this signal again.
                await pass_on(self._to_forward[0])
                del self._to_forward[0]
            if self._arrivals.pending:
                await self._loop.sleep(timings.POLL_INTERVAL)
            self._loop.hurry()
