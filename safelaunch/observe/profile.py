"""A sampling profile of one rank: how its main thread spends its time, and how fast it steps.

The observer adds each sample of a rank that has called init_process_group. explain/slowness.py
compares the ranks' summaries to find any that hold the job back. A profile has no part in whether a
job is ended.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from ..base import timings
from ..model import Counts, Frame, GpuLoad, GpuReading, Period, ProfileSummary, Stack
from ..model.stacks import frames_below_user_code, innermost_user_frame, is_framework_frame
from ..model.torch_calls import distributed_call, has_frame_matching, possible_wait

_MOST_SAMPLES = 1000  # that are kept
_MOST_LINES = 3  # in the summary of a period
_LEAST_GPU_READINGS = 3  # A period with fewer has no average.

# Patterns for a frame's "file:function".
_IN_DATALOADER = "torch/utils/data/dataloader.py:"
_GETS_NEXT_BATCH = "/torch/utils/data/dataloader.py:_next_data$"
_LOADS_A_BATCH_ITSELF = "/torch/utils/data/_utils/fetch.py:"
# A function whose name suggests saving. torch.utils.checkpoint is for gradients, and does not save.
_SAVES = r"(?i)(?<!torch/utils/checkpoint.py):((\w*_)?(save|ckpt)\w*|\w*checkpoint)$"


class ProfileSample(NamedTuple):
    """One sample of a rank."""

    now: float  # its time, on the loop's clock
    stack: Stack = ()  # of the main thread; empty if the rank did not answer
    worker: Stack = ()  # of the DataLoader worker that the rank waits for
    sleeps: bool = False  # The main thread is asleep in the kernel.
    is_waiting: bool = False  # It is in Work.wait, or waits for another thread that is.
    has_finished_collective: bool = False  # since the sample before
    collectives: int = 0  # calls so far, on all of its groups
    messages: int = 0  # sends and receives so far
    uses_nccl: bool = False


class _ClassifiedSample(NamedTuple):
    """What the profile keeps of a sample."""

    at: float
    doing: str  # the name of a field of Counts
    line: Frame | None  # the line of the user's code to which the time is charged, if any


class _CountAt(NamedTuple):
    """The value of a running total at some time."""

    at: float
    total: int


def _classify(sample: ProfileSample) -> str:
    """Return what the main thread is doing, as the name of a field of Counts."""
    stack = sample.stack
    # The only sign of gloo's wait in a backward pass is that the thread sleeps.
    sleeps_in_torch = sample.sleeps and possible_wait(stack)
    if sample.is_waiting or sleeps_in_torch or distributed_call(stack):
        return "peers"
    if has_frame_matching(stack, _IN_DATALOADER):
        return "loader"
    return "saving" if has_frame_matching(stack, _SAVES) else "own"


def _line_to_charge(stack: Stack) -> Frame | None:
    """Return the user's line, unless it is only a `fit()` inside which a framework loads data."""
    library_frames = frames_below_user_code(stack)
    is_in_a_loader = has_frame_matching(library_frames, _IN_DATALOADER)
    outside_torch = [frame for frame in library_frames if "/torch/" not in frame.file]
    if is_in_a_loader and any(is_framework_frame(frame) for frame in outside_torch):
        return None
    return innermost_user_frame(stack)


class Profile:
    """The recent samples of one rank.

    A sample counts only once a collective has followed it, so that a stall does not distort the
    picture of how the job ran before it.
    """

    def __init__(self) -> None:
        self._confirmed: deque[_ClassifiedSample] = deque(maxlen=_MOST_SAMPLES)
        # The samples since the last collective.
        self._unconfirmed: deque[_ClassifiedSample] = deque(maxlen=_MOST_SAMPLES)
        self._gpu_loads: deque[tuple[float, GpuLoad]] = deque(maxlen=_MOST_SAMPLES)  # with times
        self._collectives: deque[_CountAt] = deque()  # at each recent sample
        self._steps: deque[_CountAt] = deque()  # at each recent change in the count of steps
        self._last_sample = ProfileSample(now=0)
        self._last_message_at = -inf  # when it was last seen to have sent or received
        self._has_no_workers = False

    def add(self, sample: ProfileSample) -> None:
        """Add a sample. If it shows a collective, the samples since the last one now count."""
        previous = self._last_sample
        self._last_sample = sample
        line = innermost_user_frame(sample.worker) or _line_to_charge(sample.stack)
        self._unconfirmed.append(_ClassifiedSample(sample.now, _classify(sample), line))

        if has_frame_matching(sample.stack, _GETS_NEXT_BATCH):
            self._has_no_workers = has_frame_matching(sample.stack, _LOADS_A_BATCH_ITSELF)
        if sample.messages != previous.messages:
            self._last_message_at = sample.now
        self._collectives.append(_CountAt(sample.now, sample.collectives))
        while sample.now - self._collectives[0].at > timings.RECENT_PACE:
            self._collectives.popleft()

        # The main thread may be waiting for another thread that issues the collectives.
        has_issued_by_a_thread = sample.is_waiting and sample.collectives != previous.collectives
        if sample.collectives and (sample.has_finished_collective or has_issued_by_a_thread):
            if self._confirmed:
                self._confirmed.extend(self._unconfirmed)
            else:  # The time before the first collective is start-up, and is left out.
                self._confirmed.append(self._unconfirmed[-1])
            self._unconfirmed.clear()

    def add_step(self, now: float, step: int | None) -> None:
        """Note the rank's count of optimizer steps, if it has changed.

        `steps_per_second` is worked out from these counts.
        """
        if not step or (self._steps and step == self._steps[-1].total):
            return
        self._steps.append(_CountAt(now, step))
        # Two are always kept, so that a job with very slow steps has a rate too.
        while len(self._steps) > 2 and now - self._steps[0].at > timings.RECENT_PACE:
            self._steps.popleft()

    @property
    def steps_per_second(self) -> float:
        """The recent rate of optimizer steps, up to the last one. It is 0 if that is not known."""
        if len(self._steps) < 2:
            return 0.0
        oldest = self._steps[0]
        newest = self._steps[-1]
        return max(0, newest.total - oldest.total) / (newest.at - oldest.at)

    def add_reading(self, now: float, reading: GpuReading) -> None:
        """Add a reading of the rank's GPU. Those before its first collective are dropped.

        The readings are compared between ranks, to find a GPU that holds the job back.
        """
        if self._confirmed and reading.busy is not None:
            load = GpuLoad(
                busy=reading.busy / 100,
                memory=reading.memory / 100,
                throttled=float(reading.is_throttled),
                megahertz=reading.megahertz,
            )
            self._gpu_loads.append((now, load))

    def summary(self, number: int, with_lines: bool) -> ProfileSummary:
        """Return the summary for rank `number`. It has the busiest lines only if `with_lines`."""
        if not self._confirmed:
            return ProfileSummary(number)
        oldest = self._collectives[0]
        newest = self._collectives[-1]
        collectives = max(0, newest.total - oldest.total)
        seconds = newest.at - oldest.at
        return ProfileSummary(
            number,
            recent=self._period(timings.RECENT_PACE, with_lines),
            long=self._period(timings.LONG_PACE, with_lines),
            collectives_per_second=collectives / seconds if seconds > 0 else 0,
            uses_nccl=self._last_sample.uses_nccl,
            has_no_workers=self._has_no_workers,
            is_a_stage=newest.at - self._last_message_at < timings.LONG_PACE,
        )

    def _period(self, seconds: float, with_lines: bool) -> Period:
        """Sum up the `seconds` that end with the last sample that counts."""
        end = self._confirmed[-1].at
        samples = [sample for sample in self._confirmed if end - sample.at <= seconds]
        loads = [load for at, load in self._gpu_loads if 0 <= end - at <= seconds]
        doing = Counter(sample.doing for sample in samples)
        return Period(
            seconds=min(seconds, end - self._confirmed[0].at),
            counts=Counts(
                own=doing["own"],
                loader=doing["loader"],
                peers=doing["peers"],
                saving=doing["saving"],
            ),
            gpu=_average(loads) if len(loads) >= _LEAST_GPU_READINGS else None,
            lines=_busiest_lines(samples) if with_lines else (),
        )


def _average(loads: Sequence[GpuLoad]) -> GpuLoad:
    return GpuLoad(
        busy=sum(load.busy for load in loads) / len(loads),
        memory=sum(load.memory for load in loads) / len(loads),
        throttled=sum(load.throttled for load in loads) / len(loads),
        megahertz=sum(load.megahertz for load in loads) / len(loads),
    )


def _busiest_lines(samples: Sequence[_ClassifiedSample]) -> tuple[tuple[Frame, int, bool], ...]:
    """Return the lines with the most samples, as `Period.lines` has them."""
    counts = Counter(
        (sample.line, sample.doing == "loader")
        for sample in samples
        if sample.line and sample.doing != "peers"
    )
    return tuple(
        (line, count, is_loading) for (line, is_loading), count in counts.most_common(_MOST_LINES)
    )
