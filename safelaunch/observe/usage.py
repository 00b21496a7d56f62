"""What a family of processes has used, leaving out the threads that only wait."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

from ..base import procfs
from ..model.observations import Usage
from . import tcp

# Backends' own threads, which poll or spin whether or not anything moves.
_NOT_WORK = ("NCCL", "pt_nccl", "pt_tcpstore", "gloo_tcp_loop", "cuda-EvtHandlr", "cuda0", "TP_")
_RUNS_BACKWARD = "pt_autograd"
_WORKS_ELSEWHERE = ("srun", "ssh", "docker", "podman", "kubectl", "sbatch", "salloc", "pdsh")


class Sockets:
    """The kernel's table, read at most once and only if it is needed."""

    def __init__(self, store_ports: Iterable[int] = ()) -> None:
        self._store_ports = set(store_ports)  # NCCL's monitor polls the store for ever

    @functools.cached_property
    def _table(self) -> dict[str, tcp.Socket]:
        found = tcp.sockets() or {}
        return {name: s for name, s in found.items() if self._store_ports.isdisjoint(s.ports)}

    def of(self, pid: int) -> dict[str, tcp.Socket]:
        names = [name for name in procfs.descriptors(pid).values() if name.startswith("socket:")]
        return {name: self._table[name] for name in names if name in self._table}


class Tally:
    """Running totals that never fall, though processes and sockets come and go."""

    def __init__(self) -> None:
        self.network = 0  # of the first process alone
        self.unsent = False
        self.opaque = False
        self.backward_threads: list[int] = []
        self._family_network = 0
        self._seen: dict[str, int] = {}

    def measure(
        self, pids: Sequence[int], probe_threads: Mapping[int, int], sockets: Sockets, main: int = 0
    ) -> Usage:
        """`main` is a process whose main thread is judged apart."""
        cpu, read, written, runnable = 0.0, 0, 0, set()
        seen, self.unsent, self.opaque, self.backward_threads = {}, False, False, []
        for pid in pids:
            whole, io = procfs.stat(pid), procfs.io(pid) or procfs.Io()
            cpu += whole.cpu + whole.children_cpu
            read += io.read + whole.major_faults * 4096
            written += io.written + io.storage // 8  # storage rounds each small write up to a page
            self.opaque |= whole.name in _WORKS_ELSEWHERE
            for thread in procfs.threads(pid):
                part = procfs.stat(pid, thread)
                if pid == main and part.name.startswith(_RUNS_BACKWARD):
                    self.backward_threads.append(thread)
                elif thread not in (main, probe_threads.get(pid)):
                    if not part.name.startswith(_NOT_WORK):
                        runnable |= {thread} if part.status == "R" else set()
                        continue
                part_io = procfs.io(pid, thread) or procfs.Io()
                cpu, read, written = cpu - part.cpu, read - part_io.read, written - part_io.written
            for name, line in sockets.of(pid).items():
                if name not in seen:
                    seen[name], new = line.moved, line.moved - self._seen.get(name, 0)
                    self._family_network += new
                    self.network += new if pid == main else 0
                    self.unsent |= line.unsent > 0
        self._seen = seen
        return Usage(cpu, read, written + self._family_network, frozenset(runnable))


def bytes_moved(pids: Iterable[int], sockets: Sockets, apart_from: int = 0) -> int:
    """A number that changes when any of these processes moves a byte of its own."""
    inherited, total = sockets.of(apart_from) if apart_from else {}, 0
    for pid in pids:
        total += sum(procfs.io(pid) or ())
        total += sum(line.moved for name, line in sockets.of(pid).items() if name not in inherited)
    return total
