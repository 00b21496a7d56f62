"""Records for how fast a job runs, and how its ranks spend their time.

observe/profile.py sums up the samples of each rank in a `ProfileSummary`. explain/slowness.py
compares those to get the job's `Pace`, which names any ranks that hold the others back. A "share"
is a fraction from 0 to 1.
"""

from typing import NamedTuple, Optional

from .frames import Frame


class Counts(NamedTuple):
    """How many samples found a rank's main thread doing each thing."""

    own: int = 0  # anything other than the three below
    loader: int = 0  # getting a batch from a DataLoader
    peers: int = 0  # waiting for other ranks
    saving: int = 0  # saving a checkpoint


class GpuLoad(NamedTuple):
    """The averages of NVML's readings of a rank's GPU."""

    busy: float  # the share of the time in which a kernel ran
    memory: float  # the share of the time in which its memory was read or written
    throttled: float  # the share of the readings in which it was throttled
    megahertz: float  # its SM clock


class Period(NamedTuple):
    """One rank's samples over a stretch of time."""

    seconds: float = 0  # the length of that stretch
    counts: Counts = Counts()
    gpu: Optional[GpuLoad] = None  # None if there were too few readings
    # The lines at which it was seen most often, other than while waiting for other ranks. Each
    # comes with its number of samples, and with whether the rank was loading data there.
    lines: tuple[tuple[Frame, int, bool], ...] = ()


class ProfileSummary(NamedTuple):
    """How one rank has spent its time, up to its last collective."""

    number: int  # the rank
    recent: Period = Period()  # the last timings.RECENT_PACE seconds
    long: Period = Period()  # the last timings.LONG_PACE seconds
    collectives_per_second: float = 0
    uses_nccl: bool = False
    has_no_workers: bool = False  # Its DataLoader loads in the main thread.
    is_a_stage: bool = False  # It sends and receives, so its waits may be a pipeline's bubbles.


class Shares(NamedTuple):
    """The shares of one rank's time, which add up to 1."""

    number: int  # the rank
    own: float  # doing its own work, including saving
    loader: float  # getting batches from a DataLoader
    peers: float  # waiting for other ranks


class Pace(NamedTuple):
    """How fast the whole job runs, and what holds it back."""

    collectives_per_second: float = 0  # the median over the ranks
    shares: tuple[Shares, ...] = ()  # one for each rank
    seconds: float = 0  # the time over which the shares were measured
    # What holds the job back: "rank" (a rank's own code), "loader" or "gpu" (a throttled one).
    # None if nothing stands out, and then the next four fields are empty too.
    held_by: Optional[str] = None
    ranks: tuple[int, ...] = ()  # the ranks that hold it back
    where: Optional[Frame] = None  # the line at which the time is lost, if known
    cost: float = 0  # the share of the job's time that those ranks cost
    has_no_workers: bool = False  # The DataLoaders of all those ranks have num_workers=0.
    step: Optional[int] = None  # the median of the ranks' optimizer steps; None if there are none
    steps_per_second: float = 0  # the recent rate of that median rank; 0 if not known
