"""What the kernel says of the job during one sample. Each thing is read at most once."""

from __future__ import annotations

import os
from collections import defaultdict
from functools import cache, cached_property

from ..base import procfs
from ..process import children
from . import sockets


class Kernel:
    def __init__(self) -> None:
        self.stat, self.io = cache(procfs.stat), cache(procfs.io)
        self.threads, self.descriptors = cache(procfs.threads), cache(procfs.descriptors)
        self.children, self.connections = cache(procfs.children), cache(self._connections)

    @cached_property
    def _tcp(self) -> dict[str, sockets.Tcp] | None:
        return sockets.tcp()

    @cached_property
    def _unix_peers(self) -> dict[str, str]:
        return sockets.unix_peers()

    def tcp(self, name: str) -> sockets.Tcp | None:
        return (self._tcp or {}).get(name)

    def _connections(self, pid: int) -> dict[int, tuple[str, sockets.Tcp]] | None:
        """By descriptor. None if it has sockets whose traffic the kernel will not tell."""
        names = procfs.network_sockets(pid, self.descriptors(pid))
        if names and self._tcp is None:
            return None
        return {fd: (name, each) for fd, name in names.items() if (each := self.tcp(name))}

    @cached_property
    def _holders(self) -> dict[str, list[tuple[int, int]]]:
        """The pids and descriptors of each pipe and socket, in the job and in the supervisor."""
        found = defaultdict(list)
        for pid in (os.getpid(), *self.job):
            for fd, name in self.descriptors(pid).items():
                found[name].append((pid, fd))
        return found

    @cached_property
    def job(self) -> list[int]:
        return procfs.descendants(os.getpid(), frozenset(children.couriers))

    def other_end(self, name: str, writes: bool) -> list[int]:
        """The job's processes that hold it. None do, if what we inherited leads outside."""
        if name.startswith("pipe:"):
            ends = self._holders[name]
            pids = [pid for pid, fd in ends if procfs.open_for_writing(pid, fd) != writes]
        else:
            ends = self._holders[self._peer_of(name)]
            pids = [pid for pid, _ in ends]
        return [] if any(pid == os.getpid() for pid, _ in ends) else list(dict.fromkeys(pids))

    def has_peer(self, name: str) -> bool:
        return name in self._unix_peers

    def is_ours(self, name: str) -> bool:
        """The supervisor holds it too."""
        return name in self.descriptors(os.getpid()).values()

    def _peer_of(self, name: str) -> str:
        if not (ours := self.tcp(name)):
            return self._unix_peers.get(name, "")
        return self._by_address.get((ours.ports[::-1], ours.hosts[::-1]), "")

    @cached_property
    def _by_address(self) -> dict[object, str]:
        return {(each.ports, each.hosts): name for name, each in (self._tcp or {}).items()}

    @cached_property
    def is_in_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(0) == os.getpgrp()
        except OSError:
            return False
