"""What counts as a sign of life in one rank. Where a sample can be read two ways, it is one."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from ..base import timings

_STARVED = 3  # samples in a row in which a thread has wanted a CPU
_MOST_PLACES = 500


class Usage(NamedTuple):
    """Running totals."""

    cpu: float = 0
    read: float = 0
    written: float = 0  # and sent or received over the network
    runnable: tuple[int, ...] = ()  # the threads that want a CPU


# Per second. These are above a logger's ticking, and above a system monitor's reading of /proc.
FLOORS = Usage(cpu=0.05, read=64 * 1024, written=8 * 1024)


class Sample(NamedTuple):
    """The defaults stand for a rank of which /proc shows nothing."""

    now: float = 0
    has_finished_collective: bool = False  # Its main thread has issued or finished a collective.
    place: int | None = None  # It stands for the lines that its main thread is at.
    moved: int = 0  # bytes, by its main thread and by the children and workers that it waits for
    wakeups: Mapping[int, int] = {}  # by thread, of those of them whose waits have no deadline
    own: Usage | None = None  # the CPU time of its own process
    helpers: Usage | None = None  # that of its other Python threads and children, and all bytes
    gpu_works: bool = False
    is_hidden: bool = True


class UsageMeter:
    """Tells steady or bursty work from ticking."""

    def __init__(self) -> None:
        self._quiet: deque[tuple[float, Usage]] = deque()  # the samples since the last work
        self._runnable: deque[set[int]] = deque([set()], _STARVED)

    def works(self, now: float, usage: Usage | None) -> bool:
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
        if works := on_average or twice_in_a_row or is_starved:
            self._quiet = deque([(now, usage)])
        return works


def _is_above_the_floors(before: tuple[float, Usage], after: tuple[float, Usage]) -> bool:
    (start, old) = before
    (end, new) = after
    used = (new.cpu - old.cpu, new.read - old.read, new.written - old.written)
    return any(amount > floor * (end - start) for amount, floor in zip(used, FLOORS[:3]))


class Signs(NamedTuple):
    """What one sample has shown."""

    goes_on: bool = False  # Its main thread has finished a collective or reached a new line.
    is_fed: bool = False  # That thread, or one that it waits for, has moved a byte or been woken.
    is_helped: bool = False  # Other threads and processes work, or its GPU does.
    computes: bool = False
    is_hidden: bool = False

    def show_life(self, waits_for_peers: bool) -> bool:
        """A rank that waits for its peers may spin, and so may its backend's threads."""
        may_work = (self.computes or self.is_hidden) and not waits_for_peers
        return self.goes_on or self.is_fed or self.is_helped or may_work


class LifeDetector:
    """Compares each sample of a rank with those before it."""

    def __init__(self) -> None:
        self._last = Sample()
        self._places: set[int | None] = {None}  # those seen since its last collective
        self._own = UsageMeter()
        self._helpers = UsageMeter()

    def signs_in(self, sample: Sample) -> Signs:
        last = self._last
        self._last = sample
        if sample.has_finished_collective or len(self._places) > _MOST_PLACES:
            self._places = {None}
        is_a_new_place = sample.place not in self._places
        self._places.add(sample.place)
        was_woken = any(last.wakeups.get(each, n) != n for each, n in sample.wakeups.items())
        return Signs(
            goes_on=sample.has_finished_collective or is_a_new_place,
            is_fed=sample.moved != last.moved or was_woken,
            is_helped=self._helpers.works(sample.now, sample.helpers) or sample.gpu_works,
            computes=self._own.works(sample.now, sample.own),
            is_hidden=sample.is_hidden,
        )
