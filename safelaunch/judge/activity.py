"""From samples of one rank to its state. Where they can be read two ways, it is working."""

from __future__ import annotations

from collections import deque

from ..base import timings
from ..model import DEBUGGER, IDLE, NOW, SPINNING, STOPPED, UNKNOWN, WAITING, WORKING, Sample, Usage
from . import stacks

_STARVED = 3  # samples in a row in which a thread wanted a CPU
_MOST_PLACES = 500


# Per second. Above a logger's ticking, and above a system monitor's reading of /proc.
FLOORS = Usage(cpu=0.05, read=64 * 1024, written=8 * 1024)


class Meter:
    """Tells steady or bursty work from ticking."""

    def __init__(self) -> None:
        self.quiet: deque[tuple[float, Usage]] = deque()  # the samples since the last work
        self._runnable: deque[frozenset[int]] = deque([frozenset()], _STARVED)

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


class Activity:
    def __init__(self) -> None:
        self.state, self.inside, self.helped, self.busy = WORKING, "", False, False
        self.uninterruptible = False
        self.progressed = self.active = NOW
        self._last: Sample | None = None
        self._places: set[int] = set()  # the stacks seen since the counters last changed
        self._runnable = 0
        self._meter = Meter()

    @property
    def needs_helpers(self) -> bool:
        """Whether its other threads and processes are worth reading. A busy rank works anyway."""
        return not self.busy or self.state == WAITING

    def update(self, sample: Sample) -> None:
        last, self._last = self._last, sample
        if not last:
            return
        self._runnable = self._runnable + 1 if sample.status == "R" else 0
        self.busy = sample.cpu - last.cpu > FLOORS.cpu * (sample.now - last.now)
        self.busy |= self._runnable >= _STARVED
        helpers_work = self._meter.works(sample.now, sample.helpers)
        self.inside = self._waits_in(sample, last)
        if sample.status == "T":
            self.state = STOPPED
        elif sample.attended or sample.status == "t" or stacks.in_debugger(sample.stack or ()):
            self.state = DEBUGGER
        elif self._goes_on(sample, last) or (helpers_work and not self.inside):
            self.state = WORKING
        elif self.inside:
            self.state = WAITING
        elif self.busy:
            self.state = SPINNING
        elif sample.opaque or not sample.status:
            self.state = UNKNOWN
        else:
            self.state = STOPPED if sample.status == "D" else IDLE
        self.uninterruptible = self.state == STOPPED and sample.status == "D"
        polls_its_store = self.inside == stacks.AGENT  # It does so a hundred times a second.
        self.helped = self.state in (WAITING, IDLE) and self._meter.unsure and not polls_its_store
        self.inside = self.inside if self.state == WAITING else ""
        self.progressed = NOW if self.state == WORKING else min(self.progressed, last.now)
        still = self.state in (WAITING, IDLE, STOPPED) and not self.helped
        self.active = min(self.active, last.now) if still else NOW

    def _waits_in(self, sample: Sample, last: Sample) -> str:
        """The call in which the main thread waits for its peers, if it does."""
        stack = sample.stack or ()
        if call := stacks.distributed_call(stack):
            return call
        if sample.joining and sample.stack is None:
            return stacks.RENDEZVOUS  # Older torch holds the GIL there, and silences the probe.
        place = stacks.possible_wait(stack)
        if not sample.pending:
            unrecorded = place == stacks.WAIT and "sends" in stack[0].marks
            return place if unrecorded and not self.busy else ""
        if sample.pending == "?":
            certain = any("polls a collective" in frame.marks for frame in stack[:3])
            return place if certain or not self.busy else ""
        if place == stacks.POLL:
            return place
        if not stack or stacks.parked(stack) or sample.queued:
            return ""
        # A gloo wait sleeps. An NCCL wait spins, at whichever line next needs the GPU.
        if not self.busy or (sample.pending == "nccl" and stack == last.stack):
            return place or stacks.LATER_CALL
        return ""

    def _goes_on(self, sample: Sample, last: Sample) -> bool:
        """It has issued a collective, has reached a new line, or moves bytes."""
        if sample.advanced or len(self._places) > _MOST_PLACES:
            self._places.clear()
        place = hash(tuple(frame[:2] for frame in sample.stack or ()))
        new_place = sample.stack is not None and place not in self._places
        self._places.add(place)
        if sample.advanced:
            return True
        if self.inside in (stacks.POLL, stacks.AGENT):
            return False
        # A rendezvous that retries reads /etc/hosts and logs warnings.
        return new_place or (self.inside != stacks.RENDEZVOUS and _moves_bytes(sample, last))


def _moves_bytes(sample: Sample, last: Sample) -> bool:
    def changed(after: int | None, before: int | None) -> bool:
        return None not in (after, before) and after != before

    if sample.moved != last.moved or changed(sample.delegated, last.delegated):
        return True
    if sample.wakeups == last.wakeups or sample.pending == "nccl":
        return False
    # No counter has a thread's bytes on a socket, so infer them from where it keeps waking up.
    stack = sample.stack or ()
    if sample.status == "D" or stacks.woken_by_data(stack):
        return True
    talks = not stacks.napping(stack) or any("talks" in frame.marks for frame in stack[:3])
    return talks and changed(sample.network, last.network)
