"""How a job's time is spent."""

from typing import NamedTuple, Optional

from .frames import Frame


class Counts(NamedTuple):
    """Samples of a rank's main thread, by what it was doing."""

    own: int = 0
    loader: int = 0
    peers: int = 0
    saving: int = 0


class GpuLoad(NamedTuple):
    """Averages of NVML's readings. All but the clock are shares."""

    busy: float
    memory: float
    throttled: float
    megahertz: float


class Period(NamedTuple):
    seconds: float = 0
    counts: Counts = Counts()
    gpu: Optional[GpuLoad] = None
    lines: tuple[tuple[Frame, int, bool], ...] = ()  # each with its samples, and if it loads data


class ProfileSummary(NamedTuple):
    """Of one rank, up to its last collective."""

    number: int
    recent: Period = Period()
    long: Period = Period()
    collectives_per_second: float = 0
    uses_nccl: bool = False
    has_no_workers: bool = False  # Its DataLoader loads in the main thread.
    is_a_stage: bool = False  # It sends and receives, so its waits may be a pipeline's bubbles.


class Shares(NamedTuple):
    number: int
    own: float
    loader: float
    peers: float


class Pace(NamedTuple):
    collectives_per_second: float = 0
    shares: tuple[Shares, ...] = ()
    seconds: float = 0  # over which those were taken
    held_by: Optional[str] = None  # rank, loader or gpu
    ranks: tuple[int, ...] = ()
    where: Optional[Frame] = None
    cost: float = 0  # the share of the job's time that they cost
    has_no_workers: bool = False  # The DataLoaders of all those ranks have num_workers=0.
    step: Optional[int] = None  # the median of the ranks' optimizer steps
    steps_per_second: float = 0
