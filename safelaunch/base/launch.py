"""How a job was launched, and what may stand in the way of its rendezvous."""

from typing import NamedTuple


class Launch(NamedTuple):
    world: int = 0  # 0: one process, which may start ranks of its own
    devices: int = 0
    nodes: int = 0  # 0: the launcher does not tell
    endpoint: str = ""
    ours: bool = False  # safelaunch chose to start this many ranks
    slurm: bool = False
    gpus: int = 0  # on each node, by the scheduler
    probed: bool = True
    port_was_given: bool = False  # so others may know it too

    @property
    def is_even(self) -> bool:
        return self.devices * self.nodes == self.world


class Obstacle(NamedTuple):
    text: str  # as the system words it
    is_refusal: bool = False  # the host answers, but nothing listens on the port


class Birth(NamedTuple):
    """Of the process that the user started. The run is named after it."""

    pid: int
    time: float
