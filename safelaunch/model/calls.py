"""A rank's process groups, and the collectives, sends and receives that are pending on them.

observe/recorder.py builds these records from torch's Flight Recorder (its ring buffer of recent
collectives) and from notes made by the probe (safelaunch's code inside each rank). judge/rule.py
compares them between ranks to prove a deadlock, and explain/ uses them to say who is at fault.

A "message" here is a point-to-point call: a send or a receive.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, Optional

MOST_PENDING = 64  # the most pending calls that a Record holds

# The families of collectives, as `Call.family` names them.
_NEED_EVERY_MEMBER = ("allreduce", "allgather", "reducescatter", "alltoall", "barrier")
_HAVE_A_ROOT = ("broadcast", "reduce", "gather", "scatter")
# The families in which every member must pass the same number of bytes. The list is shorter for
# gloo, which records the sizes of the other families in its own way.
_SAME_SIZE_ON_ALL_BACKENDS = ("allreduce", "broadcast")
_SAME_SIZE_ON_NCCL = (*_SAME_SIZE_ON_ALL_BACKENDS, "allgather", "reducescatter", "reduce")


class Call(NamedTuple):
    """One collective, send or receive that a rank has issued."""

    backend: str  # such as "gloo" or "nccl"
    group: str  # torch's name for the process group
    sequence: int  # its number within the group; messages are counted apart from collectives
    operation: str  # as the Flight Recorder names it, such as "all_reduce"; or "send" or "recv"
    size: int = 0  # in bytes; 0 if not known
    record: int = 0  # the id of its entry in the Flight Recorder
    in_backward: bool = False  # One of autograd's threads issued it, so it has no Python frames.
    is_awaited: bool = True  # The main thread waits for it, or that thread's CUDA stream does.
    was_polled: bool = False  # The main thread has called is_completed() on it and got False.
    peer: int = -1  # the global rank at the other end of a message; -1 if not known
    batch: int = 0  # the same for messages that were issued as one batch; 0 outside a batch

    @property
    def is_message(self) -> bool:
        """Whether this is a send or a receive, and not a collective."""
        return self.operation in ("send", "recv")

    @property
    def label(self) -> str:
        """The call's name for a report, such as "all_reduce" or "send to rank 2"."""
        if self.is_message and self.peer >= 0:
            direction = "send to" if self.operation == "send" else "recv from"
            return f"{direction} rank {self.peer}"
        return "barrier" if "barrier" in self.operation else self.operation.strip("_")

    @property
    def family(self) -> str:
        """The kind of collective, whichever variant was called. Empty if it is not a known kind.

        Calls of different families never pair up.
        """
        return _family(self.backend, self.operation)

    @property
    def needs_every_member(self) -> bool:
        """Whether the call can finish only after every member of the group has issued it.

        A call that has a root, such as a broadcast, may finish on some members before that.
        """
        return self.family in _NEED_EVERY_MEMBER

    @property
    def terms(self) -> tuple[str, int]:
        """The kind and size on which the members' calls must agree. A size of 0 agrees with any.

        Ranks whose pending calls have conflicting terms are in a collective mismatch.
        """
        same_size = _SAME_SIZE_ON_NCCL if self.backend == "nccl" else _SAME_SIZE_ON_ALL_BACKENDS
        size = self.size if self.family in same_size else 0
        return self.family or self.operation, size


@lru_cache(maxsize=256)
def _family(backend: str, operation: str) -> str:
    """Return an operation's family, such as "allgather" for "_all_gather_base", or ""."""
    name = operation.removesuffix("_coalesced") if backend == "nccl" else operation
    name = re.sub(r"^sparse|_|(base|single|(into_)?tensor)$", "", name)
    if backend == "nccl" and name in ("allreducebarrier", "barrier"):
        return "allreduce"  # NCCL's barrier is an all-reduce.
    return name if name in (*_NEED_EVERY_MEMBER, *_HAVE_A_ROOT) else ""


class Group(NamedTuple):
    """A process group, as one of its members sees it."""

    name: str  # torch's name for it, such as "0"
    runs: tuple[tuple[int, int, int], ...]  # its members' global ranks, as (first, last, step)
    timeout: float = 0.0  # torch's timeout for its calls, in seconds; 0 if not known
    # The group was made on a store other than the default group's, so its members may be anybody.
    is_foreign: bool = False
    # How many calls this rank has made on it, by torch's counter. None if the backend has none.
    calls: Optional[int] = None
    # For each backend, the sequence number of the last collective that this rank has issued.
    issued: tuple[tuple[str, int], ...] = ()

    def members(self) -> Iterator[int]:
        """Yield the global rank of each member."""
        for first, last, step in self.runs:
            yield from range(first, last + 1, max(step, 1))


class Record(NamedTuple):
    """One rank's process groups and pending calls. It is empty until they have been read."""

    pending: tuple[Call, ...] = ()  # issued and not finished, oldest first
    groups: tuple[Group, ...] = ()  # the groups of which the rank is a member
    making: Optional[Group] = None  # the new group that its main thread is connecting, if any
    made: int = 0  # how many calls to make a group it has made, whether or not as a member
    is_whole: bool = False  # The Flight Recorder is on, so no pending collective is left out.
    # The rank at the other end of its last call, if that was a send or a receive. Otherwise empty.
    last_peer: tuple[int, ...] = ()
    last_finished: Optional[Call] = None  # the newest call that has finished, if one is recorded

    def group_of(self, call: Call) -> Group:
        """Return the group on which a call was made, or a group with no members if not known.

        A call holds only its group's name. The group says which ranks must take part in the call,
        and when torch gives up on it.
        """
        for group in self.groups:
            if group.name == call.group:
                return group
        return Group(call.group, ())
