"""The `Site` record: who started this safelaunch, and its place among the job's processes.

A "task" is one of the processes that a launcher such as srun or mpirun starts. Under
`srun safelaunch train.py` each task is a supervisor: a safelaunch process that watches ranks.
"""

from typing import NamedTuple

from ..base.errors import Refusal
from ..base.types import Environ
from ..base.words import shorten

MOST_TASKS = 10_000_000

# The values of `Site.kind`.
MACHINE = "machine"  # There is no scheduler or launcher.
TASK = "task"  # We are one of the tasks that a launcher has started.
NODE = "node"  # A platform runs one safelaunch on each node, and leaves the ranks to us.
ALLOCATION = "allocation"  # We are in a job's shell: it holds nodes, but has started no tasks.


class Site(NamedTuple):
    """What the scheduler or launcher says about the job. The defaults describe a plain machine."""

    name: str = "one machine"  # of the scheduler or launcher, as messages show it
    kind: str = MACHINE
    task: int = 0  # our index among the job's tasks
    tasks: int = 1  # 0 if the launcher does not say
    local_task: int = 0  # our index among the tasks on this node
    local_tasks: int = 1  # On a NODE site, the ranks to start here; 0 if the platform does not say.
    node: int = 0  # this node's index
    nodes: int = 1
    tasks_per_node: tuple[int, ...] = ()  # empty if the scheduler does not say
    hosts: tuple[str, ...] = ()  # in node order; empty if the scheduler does not say
    gpus: int = 0  # by the scheduler's count, on this node or on the node that has the fewest
    gpus_per_node: tuple[int, ...] = ()  # empty unless the nodes have different numbers
    gpus_per_task: int = 0  # Slurm's --gpus-per-task; 0 if it was not given
    # The ranks of each node, if they differ, as planned by the safelaunch that ran our srun.
    ranks_per_node: tuple[int, ...] = ()
    job: str = ""  # an id that all tasks of this launch share, and no others; empty if unknown
    master_addr: str = ""  # what the scheduler says, not what the user set
    master_port: int = 0  # likewise; 0 if it says nothing
    owns_rendezvous: bool = False  # The launcher set MASTER_*, so we must not change them.
    guessed_nodes: bool = False  # The launcher does not say which node this is.
    guessed_local_tasks: bool = False  # It does not say how many tasks are on this node either.
    overlap: bool = False  # This shell is a step that holds the resources, so srun needs --overlap.
    launch_with: str = ""  # a command that starts one task on each node, to suggest to the user
    notes: tuple[str, ...] = ()  # messages to print at launch


def number(environ: Environ, name: str, default: int = 0) -> int:
    """Return a variable as a whole number, or `default` if it is blank. Refuse anything else."""
    text = environ.get(name, "").strip()
    if not text:
        return default
    if text.isascii() and text.isdigit() and len(text) < 10 and int(text) <= MOST_TASKS:
        return int(text)
    raise Refusal(f"{name}={shorten(text, 60)!r} is not a usable number; correct it or unset it")


def joined(environ: Environ, *names: str) -> str:
    """Return the values of some variables, joined by spaces. Empty if none of them is set."""
    return " ".join(environ.get(name, "") for name in names).strip()
