"""Add up the CPU time and the bytes of a set of processes, whatever those are spent on.

proc_source.py and watchers/leftovers.py pass the totals to a `UsageMeter` (judge/life.py), which
decides from their growth whether the processes are working.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping

from ..base import procfs
from ..base.procfs import descriptors
from ..judge.life import Usage
from . import sockets
from .probes import Probe

_BYTES_PER_PAGE_FAULT = 4096
# The kernel's count of storage I/O rises by a whole page for even a small write. It is divided by
# this, so that a small write does not look like a large one.
_STORAGE_DIVISOR = 8


class UsageCounter:
    """Keeps running totals of TCP traffic, which do not fall when a socket is closed."""

    def __init__(self) -> None:
        self.traffic: Counter[int] = Counter()  # bytes over TCP so far, by pid
        self._bytes_by_socket: dict[str, int] = {}  # as of the last count

    def count_traffic(
        self, pids: list[int], connections: sockets.Connections, store_ports: Collection[int]
    ) -> None:
        """Add to `traffic` what those processes' connections have moved since the last call.

        A socket that several of them hold, as after a fork, counts only for the first in `pids`.
        Connections on `store_ports`, those of torch's rendezvous stores, do not count, because
        torchrun and NCCL's monitor poll their stores for ever.
        """
        before = self._bytes_by_socket
        self._bytes_by_socket = {}
        if not connections:
            return
        for pid in pids:
            for name in descriptors(pid).values():
                connection = connections.get(name)
                if not connection or name in self._bytes_by_socket:
                    continue
                if not any(port in store_ports for port in connection.ports):
                    self._bytes_by_socket[name] = connection.moved
                    self.traffic[pid] += connection.moved - before.get(name, 0)

    def usage(self, pids: list[int], probes: Mapping[int, Probe], rank_pid: int = 0) -> Usage:
        """Return the totals of those processes. All network traffic counts as written.

        The process `rank_pid` is a rank, whose own CPU time is measured elsewhere. Here only that
        of the script's other threads counts, as its probe (safelaunch's code inside it) reports.
        """
        cpu = 0.0
        read = 0
        written = sum(self.traffic.values())
        runnable = []
        for pid in pids:
            stat = procfs.stat(pid)
            io = procfs.io(pid)
            probe = probes.get(pid)
            cpu += stat.children_cpu
            read += io.read + stat.major_faults * _BYTES_PER_PAGE_FAULT
            written += io.written + io.storage // _STORAGE_DIVISOR
            if probe:
                written += probe.total_socket_bytes
            if pid != rank_pid:
                cpu += stat.cpu
                if stat.status == "R":
                    runnable.append(pid)
            elif probe:
                cpu += probe.threads_cpu
        return Usage(cpu, read, written, tuple(runnable))
