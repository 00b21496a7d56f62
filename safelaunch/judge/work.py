"""Whether other threads and processes work for a rank, or only tick beside it."""

from __future__ import annotations

from collections import deque

from ..base import timings
from ..model import Awaited, Sample, Thread, Usage
from .waits import Dependence

STARVED = 3  # samples in a row in which a thread wanted a CPU
_MOST_REMEMBERED = 4096

# Per second. Above a logger's ticking, and above a system monitor's reading of /proc.
FLOORS = Usage(cpu=0.05, read=64 * 1024, written=8 * 1024)


class Meter:
    """Tells steady or bursty work from ticking."""

    def __init__(self) -> None:
        self.quiet: deque[tuple[float, Usage]] = deque()  # the samples since the last work
        self._runnable: deque[frozenset[int]] = deque([frozenset()], STARVED)

    def works(self, now: float, usage: Usage | None) -> bool:
        self._runnable.append(frozenset(usage.runnable if usage else ()))
        if usage is None:
            self.quiet.clear()
            return False
        while len(self.quiet) > 3 and now - self.quiet[0][0] > timings.BURSTS_AVERAGED:
            self.quiet.popleft()
        self.quiet.append((now, usage))
        last = list(self.quiet)[-3:]
        working = len(last) > 1 and _above_floor(self.quiet[0], last[-1])
        working |= len(last) == 3 and all(map(_above_floor, last, last[1:]))
        working |= bool(frozenset.intersection(*self._runnable))
        if working:
            self.quiet = deque([(now, usage)])
        return working

    @property
    def unsure(self) -> bool:
        return len(self.quiet) < 2


def _above_floor(before: tuple[float, Usage], after: tuple[float, Usage]) -> bool:
    (start, old), (end, new) = before, after
    used = (new.cpu - old.cpu, new.read - old.read, new.written - old.written)
    return any(amount > floor * (end - start) for amount, floor in zip(used, FLOORS[:3]))


class Helpers:
    """The more surely a rank depends on a thread, the less it takes for that one to count.

    Of one that it needs, any byte. Of one that it may need, any answer, or bytes above the floors.
    Of a bystander, only computing: the real job may be there, beside a main thread that is parked.
    """

    def __init__(self) -> None:
        self.have_traffic = False
        self._all, self._related = Meter(), Meter()
        self._read = self._written = 0  # by those that it may need
        self._answers = 0
        self._before: dict[int, Thread] = {}
        self._latest: dict[int, Thread] = {}
        self._sockets: dict[str, int] = {}

    @property
    def are_unmeasured(self) -> bool:
        return self._related.unsure

    def work(self, sample: Sample, dependence: Dependence) -> bool:
        self._remember(sample.threads)
        for thread in dependence.maybe:
            before = self._before.get(thread.id, thread)
            self._read += thread.read - before.read
            self._written += thread.written - before.written
        usage, written = sample.helpers, self._written + sample.network
        related = usage and usage._replace(read=self._read, written=written)
        is_loud = self._all.works(sample.now, usage)
        answers, self._answers = self._answers, sample.answers
        self.have_traffic = is_loud or answers != sample.answers
        is_a_poll = dependence.chain[0].kind is not Awaited.PEERS
        return (
            self._related.works(sample.now, related)
            or (dependence.is_polling and (self.have_traffic if is_a_poll else is_loud))
            or any(map(self._does_anything, dependence.needed))
            or any(map(self._gets_results, dependence.maybe))
        )

    def _remember(self, threads: tuple[Thread, ...]) -> None:
        if len(self._before) + len(self._sockets) > _MOST_REMEMBERED:
            self._before, self._sockets = {}, {}
        self._before.update(self._latest)
        self._sockets.update(each for thread in self._latest.values() for each in thread.sockets)
        self._latest = {thread.id: thread for thread in threads}

    def has_moved(self, thread: Thread) -> bool:
        """Its wait has been answered, or is being, in a way that no count of its bytes shows."""
        if any(self._sockets.get(name, moved) != moved for name, moved in thread.sockets):
            return True
        before = self._before.get(thread.id, thread)
        was_woken = thread.wakes_for_data and before.wakes_for_data
        return (was_woken and thread.wakeups != before.wakeups) or _uses_files(thread, before)

    def _does_anything(self, thread: Thread) -> bool:
        if not (before := self._before.get(thread.id)):
            return True  # It has just been started.
        counts = ((t.read, t.written, t.answers, t.collectives) for t in (thread, before))
        return next(counts) != next(counts) or self.has_moved(thread)

    def _gets_results(self, thread: Thread) -> bool:
        before = self._before.get(thread.id, thread)
        reads_a_pipe = (
            thread.wait.kind in (Awaited.PIPE, Awaited.INPUT) and thread.read != before.read
        )
        return thread.answers != before.answers or reads_a_pipe or _uses_files(thread, before)


def _uses_files(thread: Thread, before: Thread) -> bool:
    """It goes from one slow call to the next. A flush shows no progress, however well it goes."""
    if thread.wait.kind is Awaited.FILES:
        return thread.wakeups != before.wakeups
    return thread.wait.kind is Awaited.SYNC
