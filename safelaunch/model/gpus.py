"""Records for what NVML, NVIDIA's management library, reports about a GPU.

observe/nvml_reader.py makes the readings. judge/gpu_work.py turns them into a `Gpu` state, and
gpu_faults.py into a `GpuFault`. An Xid is the driver's number for an error event.
"""

from enum import Enum
from typing import NamedTuple, Optional


class Gpu(str, Enum):
    """What a rank's GPU is doing."""

    UNSEEN = "unseen"  # There is no recent reading of a GPU that the rank may be using.
    WORKS = "works"  # It computes, which counts as a sign of life.
    SPINS = "spins"  # A kernel runs but touches no memory, as one does that waits for other ranks.
    IDLE = "idle"


class GpuFault(NamedTuple):
    """A fault of one GPU."""

    gpu: int  # NVML's index of the GPU
    uuid: str = ""
    xid: int = 0  # 0 if the driver has reported none
    ecc_errors: int = 0  # uncorrected memory errors since the job began
    is_lost: bool = False  # The driver can no longer reach the GPU.


class GpuReading(NamedTuple):
    """One reading of one GPU."""

    number: int  # NVML's index of the GPU
    uuid: str = ""
    # The processes that use it, by the host's pids. Inside a container, ours have other pids.
    pids: tuple[int, ...] = ()
    busy: Optional[int] = None  # percentage of the last second in which a kernel ran, if known
    memory: int = 0  # percentage of the last second in which its memory was read or written
    watts: float = 0.0  # the power that it draws; 0 if not known
    most_watts: float = 0.0  # its power limit; 0 if not known
    xids: tuple[tuple[int, float], ...] = ()  # its latest Xids, each with its age in seconds
    ecc_errors: int = 0  # uncorrected memory errors since the job began
    ecc_age: float = 0.0  # seconds since that count was last seen to rise
    is_lost: bool = False  # The driver can no longer reach the GPU.
    # It is slowed down by heat or by the hardware. A power cap is normal, and does not count.
    is_throttled: bool = False
    megahertz: int = 0  # its SM clock; 0 if not known
    is_idling: bool = False  # The driver has lowered its clocks for lack of work.
    held: tuple[int, ...] = ()  # bytes of GPU memory that each of `pids` holds; 0 if not known
