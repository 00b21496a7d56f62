"""Where we are, and who else is there."""

from typing import NamedTuple

from ..base.errors import Refusal
from ..base.types import Environ
from ..base.words import shorten

MOST_TASKS = 10_000_000

MACHINE = "machine"  # no scheduler, and nobody else
TASK = "task"  # one of the copies that another launcher started
NODE = "node"  # one copy on each node, with no ranks started yet
ALLOCATION = "allocation"  # a shell that holds resources, with no tasks started yet


class Site(NamedTuple):
    name: str = "one machine"
    kind: str = MACHINE
    task: int = 0
    tasks: int = 1  # 0: the launcher does not tell
    local_task: int = 0
    local_tasks: int = 1
    node: int = 0
    nodes: int = 1
    tasks_per_node: tuple[int, ...] = ()  # where the scheduler tells
    hosts: tuple[str, ...] = ()
    gpus: int = 0  # on this node, or on the one that has the fewest, by the scheduler's count
    gpus_per_node: tuple[int, ...] = ()  # only where they differ
    gpus_per_task: int = 0
    ranks_per_node: tuple[int, ...] = ()  # as our own leader has planned them, if they differ
    job: str = ""  # the same on all copies of this launch, and on no others; empty if unknown
    master_addr: str = ""  # what the scheduler says, not what the user set
    master_port: int = 0
    owns_rendezvous: bool = False  # the launcher made MASTER_*, so they must stay as they are
    guessed_nodes: bool = False  # the launcher does not tell which node this is
    guessed_local_tasks: bool = False  # nor how many copies it has started here
    overlap: bool = False  # this shell is a Slurm step that holds the resources
    launch_with: str = ""  # the words that start a copy on each of this allocation's nodes
    notes: tuple[str, ...] = ()


def number(environ: Environ, name: str, default: int = 0) -> int:
    text = environ.get(name, "").strip()
    if not text:
        return default
    if text.isascii() and text.isdigit() and len(text) < 10 and int(text) <= MOST_TASKS:
        return int(text)
    raise Refusal(f"{name}={shorten(text, 60)!r} is not a usable number; correct it or unset it")


def joined(environ: Environ, *names: str) -> str:
    return " ".join(environ.get(name, "") for name in names).strip()
