"""The CPU time and bytes of a set of processes, whatever they are for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping

from ..base import procfs
from ..base.procfs import descriptors
from ..judge.life import Usage
from . import sockets
from .probes import Probe

_PAGE = 4096


class UsageCounter:
    """Running totals that do not fall when a socket is closed."""

    def __init__(self) -> None:
        self.traffic: Counter[int] = Counter()  # bytes over TCP, by pid
        self._moved: dict[str, int] = {}  # by socket

    def count_traffic(
        self, pids: list[int], connections: sockets.Connections, store_ports: Collection[int]
    ) -> None:
        """A socket that a worker has inherited counts for the first process that holds it."""
        before = self._moved
        self._moved = {}
        for pid in pids if connections else ():
            for name in connections.keys() & descriptors(pid).values() - self._moved.keys():
                # torchrun and NCCL's monitor poll their stores for ever.
                if not any(port in store_ports for port in connections[name].ports):
                    self._moved[name] = connections[name].moved
                    self.traffic[pid] += self._moved[name] - before.get(name, 0)

    def usage(self, pids: list[int], probes: Mapping[int, Probe], rank: int = 0) -> Usage:
        """Of the process `rank`, only the CPU time of the script's other threads counts."""
        cpu, read, written, runnable = 0.0, 0, sum(self.traffic.values()), []
        for pid in pids:
            stat, io, probe = procfs.stat(pid), procfs.io(pid), probes.get(pid)
            cpu += stat.children_cpu
            read += io.read + stat.major_faults * _PAGE
            written += io.written + io.storage // 8  # Storage counts a page for a small write.
            written += sum(probe.socket_bytes.values()) if probe else 0
            if pid != rank:
                cpu += stat.cpu
                runnable += [pid] if stat.status == "R" else []
            elif probe:
                cpu += probe.threads_cpu
        return Usage(cpu, read, written, tuple(runnable))
