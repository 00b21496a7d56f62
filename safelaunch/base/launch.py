"""Records that describe how a job was launched, which many parts of the package share.

A supervisor is one safelaunch process that watches ranks. A job has several if it spans nodes, or
if another launcher starts safelaunch once for each rank.
"""

from enum import Enum, auto
from typing import NamedTuple


class Launch(NamedTuple):
    """The shape of the job as it was launched, which may differ from what the script asks for."""

    world: int = 0  # the number of ranks; 0 for one process, which may start ranks of its own
    devices: int = 0  # ranks on each node
    nodes: int = 0  # 0 if the launcher does not say
    endpoint: str = ""  # the address and port of the rendezvous
    ours: bool = False  # safelaunch, and not another launcher, chose to start this many ranks.
    slurm: bool = False  # The job runs under Slurm.
    gpus: int = 0  # on each node, according to the scheduler
    probed: bool = True  # False under --no-probe, when no code of ours runs inside the ranks
    port_was_given: bool = False  # The user chose the port, so other processes may join there too.

    @property
    def is_even(self) -> bool:
        """Whether every node has the same number of ranks.

        Only then do `devices` and `nodes` describe the job, so that a report can suggest them.
        """
        return self.devices * self.nodes == self.world


class Obstacle(NamedTuple):
    """The reason why a connection to the rendezvous address failed."""

    text: str  # the operating system's error message
    is_refusal: bool = False  # The host answers, but nothing listens on the port.


class StartInfo(NamedTuple):
    """The pid and start time of the process that the user started. They give the run its name."""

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
        """Whether it is a launcher that safelaunch chose. Signals bypass it and go to the ranks."""
        return self in (Starts.TORCHRUN, Starts.SRUN)

    @property
    def is_any_launcher(self) -> bool:
        """Whether it is a launcher, chosen either by safelaunch or by the user.

        If so, the process that we start is not a rank, and the ranks must be found below it.
        """
        return self.is_our_launcher or self is Starts.USERS_LAUNCHER

    @property
    def is_the_users_command(self) -> bool:
        """Whether the user's command runs once, just as it was typed.

        If so, a RANK and WORLD_SIZE that we have both inherited are taken as meant, and are kept.
        """
        return self in (Starts.ONE_PROCESS, Starts.USERS_LAUNCHER)

    @property
    def leaves_ranks_to_another(self) -> bool:
        """Whether a process below us on this node numbers the ranks.

        In that case we learn of other nodes only from the ranks.
        """
        return self not in (Starts.RANKS, Starts.SRUN)
