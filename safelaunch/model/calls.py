"""torch's own records of a rank: its process groups, and the calls that are pending on them."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, Optional

MOST_PENDING = 64  # calls that a record holds
_NEED_EVERY_MEMBER = ("allreduce", "allgather", "reducescatter", "alltoall", "barrier")
_HAVE_A_ROOT = ("broadcast", "reduce", "gather", "scatter")
# In these, every member passes as many bytes. gloo records the sizes of the others in its own way.
_OF_ONE_SIZE = ("allreduce", "broadcast")
_OF_ONE_SIZE_ON_NCCL = (*_OF_ONE_SIZE, "allgather", "reducescatter", "reduce")


class Call(NamedTuple):
    backend: str
    group: str
    sequence: int
    operation: str
    size: int = 0  # in bytes; 0 if not known
    record: int = 0  # its number in the recorder
    in_backward: bool = False  # A thread of autograd's issued it, so it has no frames.
    is_awaited: bool = True  # The main thread waits for it, or its stream does.
    was_polled: bool = False
    peer: int = -1  # of a send or receive, by global rank, if that is known
    batch: int = 0  # the same for messages that were issued together

    @property
    def is_message(self) -> bool:
        return self.operation in ("send", "recv")

    @property
    def label(self) -> str:
        if self.is_message and self.peer >= 0:
            return f"{'send to' if self.operation == 'send' else 'recv from'} rank {self.peer}"
        return "barrier" if "barrier" in self.operation else self.operation.strip("_")

    @property
    def family(self) -> str:
        """Calls of different families never pair up. Empty where that cannot be told."""
        return _family(self.backend, self.operation)

    @property
    def needs_every_member(self) -> bool:
        """A call that has a root may finish on some members before others have come."""
        return self.family in _NEED_EVERY_MEMBER

    @property
    def terms(self) -> tuple[str, int]:
        """What the members' calls must agree on. A size of 0 agrees with any."""
        has_size = self.family in (_OF_ONE_SIZE_ON_NCCL if self.backend == "nccl" else _OF_ONE_SIZE)
        return self.family or self.operation, self.size if has_size else 0


@lru_cache(maxsize=256)
def _family(backend: str, operation: str) -> str:
    name = operation.removesuffix("_coalesced") if backend == "nccl" else operation
    name = re.sub(r"^sparse|_|(base|single|(into_)?tensor)$", "", name)
    if backend == "nccl" and name in ("allreducebarrier", "barrier"):
        return "allreduce"
    return name if name in (*_NEED_EVERY_MEMBER, *_HAVE_A_ROOT) else ""


class Group(NamedTuple):
    name: str
    runs: tuple[tuple[int, int, int], ...]  # its members, as ranges: first, last and step
    timeout: float = 0.0  # 0 if not known
    is_foreign: bool = False  # It met at a store of its own, so its members may be anybody.
    calls: Optional[int] = None  # by torch's own counter, which some backends lack
    issued: tuple[tuple[str, int], ...] = ()  # this rank's last sequence number, by backend

    def members(self) -> Iterator[int]:
        for first, last, step in self.runs:
            yield from range(first, last + 1, max(step, 1))


class Record(NamedTuple):
    pending: tuple[Call, ...] = ()  # oldest first
    groups: tuple[Group, ...] = ()
    making: Optional[Group] = None  # the group that its main thread is connecting
    made: int = 0  # its calls that make groups, whether or not it is a member
    is_whole: bool = False  # The Flight Recorder is on, so no pending collective is left out.
    last_peer: tuple[int, ...] = ()  # of its last call, if that was a send or a receive
    last_finished: Optional[Call] = None

    def group_of(self, call: Call) -> Group:
        return next((g for g in self.groups if g.name == call.group), Group(call.group, ()))
