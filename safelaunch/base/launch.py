"""How a job was launched, and what may stand in the way of its rendezvous."""

from enum import Enum, auto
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


class StartInfo(NamedTuple):
    """Of the process that the user started. The run is named after it."""

    pid: int
    time: float


class StartedBy(Enum):
    """Who started this supervisor."""

    USER = auto()  # at a prompt, in a batch script, or as the command of a pod
    OUR_SRUN = auto()  # the srun of another safelaunch, which leads the job
    OTHER_LAUNCHER = auto()  # the user's own srun, mpirun, torchrun or the like


class Starts(str, Enum):
    """What this supervisor starts."""

    ONE_PROCESS = "one process"  # with no rank variables, as under python. It may start ranks.
    RANKS = "ranks"
    USERS_LAUNCHER = "the user's launcher"  # as in `safelaunch accelerate launch train.py`
    TORCHRUN = "torchrun"  # which starts this node's ranks
    SRUN = "srun"  # which starts a supervisor for each task. Those start the ranks.

    @property
    def is_our_launcher(self) -> bool:
        """It is a launcher that we chose. Signals go past it, straight to the ranks."""
        return self in (Starts.TORCHRUN, Starts.SRUN)

    @property
    def is_any_launcher(self) -> bool:
        return self.is_our_launcher or self is Starts.USERS_LAUNCHER

    @property
    def is_the_users_command(self) -> bool:
        """The command runs once, just as it was typed."""
        return self in (Starts.ONE_PROCESS, Starts.USERS_LAUNCHER)

    @property
    def leaves_ranks_to_another(self) -> bool:
        """Something below us on this node numbers the ranks, and only they tell of other nodes."""
        return self not in (Starts.RANKS, Starts.SRUN)
