"""What one rank has been seen doing, sample by sample."""

from __future__ import annotations

from collections import Counter, deque
from math import inf
from typing import NamedTuple

from ..base import timings
from ..model import Counts, Frame, GpuLoad, GpuReading, Period, ProfileSummary, Stack
from ..model.stacks import frames_below_user_code, innermost_user_frame, is_framework_frame
from ..model.torch_calls import distributed_call, has_frame_matching, possible_wait

_MOST_SAMPLES = 1000
_MOST_LINES = 3
# A function named `checkpoint` in torch is for gradients.
_SAVES = r"(?i)(?<!torch/utils/checkpoint.py):((\w*_)?(save|ckpt)\w*|\w*checkpoint)$"


class _CountedSample(NamedTuple):
    at: float
    doing: str  # a field of Counts
    line: Frame | None


class ProfileSample(NamedTuple):
    """One sample of a rank."""

    now: float
    stack: Stack = ()
    worker: Stack = ()  # of the DataLoader worker that it waits for
    sleeps: bool = False
    is_waiting: bool = False  # for a Work, itself or by way of a thread
    has_finished_collective: bool = False
    collectives: int = 0
    messages: int = 0
    uses_nccl: bool = False


def doing(sample: ProfileSample) -> str:
    stack = sample.stack
    # gloo's wait in a backward pass shows only in that the thread sleeps.
    sleeps_in_torch = sample.sleeps and possible_wait(stack)
    if sample.is_waiting or sleeps_in_torch or distributed_call(stack):
        return "peers"
    if has_frame_matching(stack, "torch/utils/data/dataloader.py:"):
        return "loader"
    return "saving" if has_frame_matching(stack, _SAVES) else "own"


def _telling_line(stack: Stack) -> Frame | None:
    """Return the user's line, unless it is only a `fit()` inside which a framework loads data."""
    is_in_a_loader = has_frame_matching(
        frames_below_user_code(stack), "torch/utils/data/dataloader.py:"
    )
    callers = [frame for frame in frames_below_user_code(stack) if "/torch/" not in frame.file]
    if is_in_a_loader and any(map(is_framework_frame, callers)):
        return None
    return innermost_user_frame(stack)


class Profile:
    """A sample counts once a collective has followed it, so a stall is no part of the pace."""

    def __init__(self) -> None:
        self._entries: deque[_CountedSample] = deque(maxlen=_MOST_SAMPLES)
        self._unconfirmed: deque[_CountedSample] = deque(maxlen=_MOST_SAMPLES)
        self._readings: deque[tuple[float, GpuLoad]] = deque(maxlen=_MOST_SAMPLES)
        self._totals: deque[tuple[float, int]] = deque()  # of collectives, lately
        self._steps: deque[tuple[float, int]] = deque()  # when the count of steps last changed
        self._last = ProfileSample(0)
        self._messaged_at = -inf
        self._has_no_workers = False

    def add(self, sample: ProfileSample) -> None:
        now = sample.now
        total = sample.collectives
        line = innermost_user_frame(sample.worker) or _telling_line(sample.stack)
        if has_frame_matching(sample.stack, "/torch/utils/data/dataloader.py:_next_data$"):
            self._has_no_workers = has_frame_matching(
                sample.stack, "/torch/utils/data/_utils/fetch.py:"
            )
        self._unconfirmed.append(_CountedSample(now, doing(sample), line))
        by_a_thread = sample.is_waiting and total != self._last.collectives
        self._totals.append((now, total))
        while now - self._totals[0][0] > timings.RECENT_PACE:
            self._totals.popleft()
        if sample.messages != self._last.messages:
            self._messaged_at = now
        self._last = sample
        if (sample.has_finished_collective or by_a_thread) and total:
            # What comes before its first collective is its start.
            self._entries += self._unconfirmed if self._entries else [self._unconfirmed[-1]]
            self._unconfirmed.clear()

    def add_step(self, now: float, step: int | None) -> None:
        if step and (not self._steps or step != self._steps[-1][1]):
            self._steps.append((now, step))
            while len(self._steps) > 2 and now - self._steps[0][0] > timings.RECENT_PACE:
                self._steps.popleft()

    @property
    def steps_per_second(self) -> float:
        """The recent rate of optimizer steps, up to the last one. It is 0 if that is not known."""
        if len(self._steps) < 2:
            return 0.0
        began, first_step = self._steps[0]
        ended, last_step = self._steps[-1]
        return max(0, last_step - first_step) / (ended - began)

    def add_reading(self, now: float, of: GpuReading) -> None:
        if self._entries and of.busy is not None:
            load = GpuLoad(of.busy / 100, of.memory / 100, of.is_throttled, of.megahertz)
            self._readings.append((now, load))

    def summary(self, number: int, with_lines: bool) -> ProfileSummary:
        if not self._entries:
            return ProfileSummary(number)
        (began, before) = self._totals[0]
        (now, total) = self._totals[-1]
        return ProfileSummary(
            number,
            recent=self._period(timings.RECENT_PACE, with_lines),
            long=self._period(timings.LONG_PACE, with_lines),
            collectives_per_second=max(0, total - before) / (now - began) if now > began else 0,
            uses_nccl=self._last.uses_nccl,
            has_no_workers=self._has_no_workers,
            is_a_stage=now - self._messaged_at < timings.LONG_PACE,
        )

    def _period(self, seconds: float, with_lines: bool) -> Period:
        end = self._entries[-1].at
        entries = [entry for entry in self._entries if end - entry.at <= seconds]
        loads = [load for at, load in self._readings if 0 <= end - at <= seconds]
        gpu = GpuLoad(*(sum(column) / len(loads) for column in zip(*loads))) if loads[2:] else None
        working = (entry for entry in entries if with_lines and entry.doing != "peers")
        lines = Counter((entry.line, entry.doing == "loader") for entry in working if entry.line)
        return Period(
            seconds=min(seconds, end - self._entries[0].at),
            counts=Counts(**Counter(entry.doing for entry in entries)),
            gpu=gpu,
            lines=tuple((line, n, loads) for (line, loads), n in lines.most_common(_MOST_LINES)),
        )
