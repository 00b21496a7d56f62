"""What NVML says of a GPU."""

from enum import Enum
from typing import NamedTuple, Optional


class Gpu(str, Enum):
    UNSEEN = "unseen"
    WORKS = "works"
    SPINS = "spins"  # A kernel holds it and touches no memory, as one does that waits for peers.
    IDLE = "idle"


class GpuFault(NamedTuple):
    gpu: int
    uuid: str = ""
    xid: int = 0
    ecc_errors: int = 0  # uncorrected, since the job began
    is_lost: bool = False


class GpuReading(NamedTuple):
    number: int
    uuid: str = ""
    pids: tuple[int, ...] = ()  # as the host numbers them, which a container may not
    busy: Optional[int] = None  # the percentage of the last second in which a kernel ran
    memory: int = 0  # and in which its memory was read or written
    watts: float = 0.0
    most_watts: float = 0.0
    xids: tuple[tuple[int, float], ...] = ()  # each with its age
    ecc_errors: int = 0
    ecc_age: float = 0.0  # of the last rise in that count
    is_lost: bool = False
    is_throttled: bool = False  # by heat or by the hardware; a power cap is usual
    megahertz: int = 0
    is_idling: bool = False  # The driver has lowered its clocks for lack of work.
    held: tuple[int, ...] = ()  # bytes of memory, by each of those pids
