"""Detect signs of life in one rank, by comparing each sample of it with the earlier ones.

A sign of life is anything that suggests that the rank is not hung. Each one resets the stall
timeout in judge/rule.py. An ambiguous sample counts as a sign of life, so that a working job is not
ended. docs/verdicts.md lists the signs, and observe/activity.py supplies the samples.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from ..base import timings

# A thread that is runnable in this many samples in a row is working, however little CPU it gets.
_STARVED_SAMPLES = 3
_MOST_PLACES = 500  # code locations that are remembered for one rank


class Usage(NamedTuple):
    """Running totals of the resources that some threads or processes have used."""

    cpu: float = 0  # seconds
    read: float = 0  # bytes
    written: float = 0  # bytes, including those sent or received over the network
    runnable: tuple[int, ...] = ()  # the ids of the threads that are running or waiting for a CPU


# The rates per second above which usage counts as work. They are higher than what a logger's
# heartbeat or a system monitor's reading of /proc uses, since those go on in a hung job too.
FLOORS = Usage(cpu=0.05, read=64 * 1024, written=8 * 1024)


class Sample(NamedTuple):
    """One reading of a rank. The defaults describe a rank about which /proc shows nothing."""

    now: float = 0
    has_finished_collective: bool = False  # Its main thread has issued or finished a collective.
    place: int | None = None  # a hash of the lines on its main thread's stack; None if unknown
    # The total bytes moved by its main thread, and by the children and workers that it waits for.
    moved: int = 0
    # How often each of those has been woken, by thread id. Threads in a wait with a deadline are
    # left out, because they also wake up when nothing has happened.
    wakeups: Mapping[int, int] = {}
    own: Usage | None = None  # the CPU time of its own process
    # The CPU time of its other Python threads and its children, and all of the rank's bytes.
    helpers: Usage | None = None
    gpu_works: bool = False
    is_hidden: bool = True  # /proc does not show what the rank is doing.


class UsageMeter:
    """Distinguishes steady or bursty work from background activity such as a heartbeat."""

    def __init__(self) -> None:
        self._quiet: deque[tuple[float, Usage]] = deque()  # the samples since the last work
        self._runnable: deque[set[int]] = deque([set()], maxlen=_STARVED_SAMPLES)

    def works(self, now: float, usage: Usage | None) -> bool:
        """Take in the totals at time `now`, and return whether they show work.

        They do if usage is above `FLOORS` on average over the recent samples, or in each of the
        last two intervals, or if a thread is starved of CPU. A `usage` of None means no reading.
        """
        self._runnable.append(set(usage.runnable if usage else ()))
        if usage is None:
            self._quiet.clear()
            return False
        while len(self._quiet) > 3 and now - self._quiet[0][0] > timings.BURSTS_AVERAGED:
            self._quiet.popleft()
        self._quiet.append((now, usage))
        last = list(self._quiet)[-3:]
        on_average = len(last) > 1 and _is_above_the_floors(self._quiet[0], last[-1])
        twice_in_a_row = len(last) == 3 and all(map(_is_above_the_floors, last, last[1:]))
        is_starved = bool(set.intersection(*self._runnable))
        works = on_average or twice_in_a_row or is_starved
        if works:
            self._quiet = deque([(now, usage)])
        return works


def _is_above_the_floors(before: tuple[float, Usage], after: tuple[float, Usage]) -> bool:
    """Return whether any rate between two (time, usage) samples is above its floor."""
    (start, old) = before
    (end, new) = after
    used = (new.cpu - old.cpu, new.read - old.read, new.written - old.written)
    floors = (FLOORS.cpu, FLOORS.read, FLOORS.written)
    return any(amount > floor * (end - start) for amount, floor in zip(used, floors))


class Signs(NamedTuple):
    """The signs of life that one sample has shown."""

    goes_on: bool = False  # Its main thread has finished a collective or reached a new line.
    has_io_or_wakeup: bool = (
        False  # That thread, or one that it waits for, has moved a byte or been woken.
    )
    is_helped: bool = False  # Other threads and processes work, or its GPU does.
    computes: bool = False  # Its process uses the CPU.
    is_hidden: bool = False  # /proc does not show what it is doing, so it may be working.

    def show_life(self, waits_for_peers: bool) -> bool:
        """Return whether these signs mean that the rank is alive.

        CPU use does not count while the rank waits for other ranks, because both its main thread
        and the backend's threads may spin during that wait.
        """
        may_work = (self.computes or self.is_hidden) and not waits_for_peers
        return self.goes_on or self.has_io_or_wakeup or self.is_helped or may_work


class LifeDetector:
    """Finds the signs of life of one rank, by comparing each sample with those before it."""

    def __init__(self) -> None:
        self._last = Sample()
        # The code locations seen since the last collective. None, an unknown one, is never new.
        self._places: set[int | None] = {None}
        self._own = UsageMeter()
        self._helpers = UsageMeter()

    def signs_in(self, sample: Sample) -> Signs:
        """Take in the rank's next sample, and return the signs of life that it shows."""
        last = self._last
        self._last = sample
        if sample.has_finished_collective or len(self._places) > _MOST_PLACES:
            self._places = {None}
        is_a_new_place = sample.place not in self._places
        self._places.add(sample.place)
        was_woken = any(
            last.wakeups.get(thread, count) != count for thread, count in sample.wakeups.items()
        )
        return Signs(
            goes_on=sample.has_finished_collective or is_a_new_place,
            has_io_or_wakeup=sample.moved != last.moved or was_woken,
            is_helped=self._helpers.works(sample.now, sample.helpers) or sample.gpu_works,
            computes=self._own.works(sample.now, sample.own),
            is_hidden=sample.is_hidden,
        )
