"""The kernel as a source of evidence: the CPU time and bytes of each rank and of its helpers."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence

from ..base import addresses, procfs, timings
from ..base.loop import Loop
from ..judge import stacks
from ..model import Sample, Stack, Usage
from . import tcp
from .roster import LocalRank, Roster

Samples = list[Sample]
Threads = Mapping[int, int]  # each probe's own thread, by its process
# Backends' own threads, which poll or spin whether or not anything moves.
_NOT_WORK = ("NCCL", "pt_nccl", "pt_tcpstore", "gloo_tcp_loop", "cuda-EvtHandlr", "cuda0", "TP_")
_RUNS_BACKWARD = "pt_autograd"
_WORKS_ELSEWHERE = ("srun", "ssh", "docker", "podman", "kubectl", "sbatch", "salloc", "pdsh")


class Sockets:
    """The kernel's table, read at most once and only if it is needed."""

    def __init__(self, store_ports: Iterable[int] = ()) -> None:
        self._store_ports = set(store_ports)  # NCCL's monitor polls the store for ever.

    @functools.cached_property
    def _table(self) -> dict[str, tcp.Socket]:
        found = tcp.sockets() or {}
        return {name: s for name, s in found.items() if self._store_ports.isdisjoint(s.ports)}

    def of(self, pid: int) -> dict[str, tcp.Socket]:
        return {n: self._table[n] for n in procfs.network_sockets(pid) if n in self._table}


class Tally:
    """Running totals that never fall, though processes and sockets come and go."""

    def __init__(self) -> None:
        self.network = 0  # of the first process alone
        self.unsent = False
        self.opaque = False
        self.backward_threads: list[int] = []
        self._family_network = 0
        self._seen: dict[str, int] = {}

    def measure(self, pids: list[int], ours: Threads, sockets: Sockets, main: int = 0) -> Usage:
        """`main` is a process whose main thread is judged apart."""
        cpu, read, written, runnable = 0.0, 0, 0, []
        seen, self.unsent, self.opaque, self.backward_threads = {}, False, False, []
        for pid in pids:
            whole, io = procfs.stat(pid), procfs.io(pid)
            cpu += whole.cpu + whole.children_cpu
            read += io.read + whole.major_faults * 4096
            written += io.written + io.storage // 8  # Storage counts a page for a small write.
            self.opaque |= whole.name in _WORKS_ELSEWHERE
            for thread in procfs.threads(pid):
                part = procfs.stat(pid, thread)
                if pid == main and part.name.startswith(_RUNS_BACKWARD):
                    self.backward_threads.append(thread)
                elif thread not in (main, ours.get(pid)):
                    if not part.name.startswith(_NOT_WORK):
                        runnable += [thread] if part.status == "R" else []
                        continue
                part_io = procfs.io(pid, thread)
                cpu, read, written = cpu - part.cpu, read - part_io.read, written - part_io.written
            for name, each in sockets.of(pid).items():
                if name not in seen:
                    seen[name], new = each.moved, each.moved - self._seen.get(name, 0)
                    self._family_network += new
                    self.network += new if pid == main else 0
                    self.unsent |= each.unsent > 0
        self._seen = seen
        return Usage(cpu, read, written + self._family_network, tuple(runnable))


def bytes_moved(pids: Iterable[int], sockets: Sockets, apart_from: int = 0) -> int:
    """A number that changes when any of these processes moves a byte of its own."""
    inherited, total = sockets.of(apart_from) if apart_from else {}, 0
    for pid in pids:
        total += procfs.io(pid).total
        total += sum(each.moved for name, each in sockets.of(pid).items() if name not in inherited)
    return total


class ProcSource:
    def __init__(self, loop: Loop, roster: Roster) -> None:
        self.loop, self.roster = loop, roster
        self.tallies: dict[int, Tally] = {}
        self.others = Tally()  # of the job's processes that are below no rank
        self.others_usage: Usage | None = None
        self._is_reading = False

    async def poll(self, ranks: Sequence[LocalRank], samples: list[Sample], deep: bool) -> None:
        if self._is_reading:  # The last read hangs, so all that we could add stays unknown.
            return
        self.tallies = {rank.pid: self.tallies.get(rank.pid) or Tally() for rank in ranks}
        self._is_reading, self.others_usage = True, None
        read = functools.partial(self._read, ranks, list(samples), self.roster.probes.threads())
        samples[:] = await self.loop.within(timings.SOURCE_ANSWERS, read) or samples

    def _read(self, ranks: Sequence[LocalRank], samples: Samples, ours: Threads) -> Samples:
        joins = [rank.probe.join for rank in ranks if rank.probe and rank.probe.join]
        sockets = Sockets(filter(None, (addresses.clean(join.endpoint)[1] for join in joins)))
        for at, rank in enumerate(ranks):
            samples[at] = sample = self._main_thread(rank.pid, samples[at])
            if not sample.advanced and rank.activity.needs_helpers:
                samples[at] = self._helpers(rank, sample, sockets, ours)
        if not any(sample.advanced for sample in samples):
            pids = procfs.descendants(os.getpid(), frozenset(rank.top for rank in ranks))
            self.others_usage = self.others.measure(pids, ours, sockets)
        self._is_reading = False
        return samples

    def _main_thread(self, pid: int, sample: Sample) -> Sample:
        stat, io = procfs.stat(pid, pid), procfs.io(pid, pid)
        backward = sum(procfs.stat(pid, each).cpu for each in self.tallies[pid].backward_threads)
        moved, opaque = io.total + stat.major_faults, sample.opaque or not io.is_known
        sample = sample._replace(status=stat.status, cpu=stat.cpu + backward, moved=moved)
        return sample._replace(wakeups=procfs.wakeups(pid), opaque=opaque)

    def _helpers(self, rank: LocalRank, sample: Sample, sockets: Sockets, ours: Threads) -> Sample:
        family, tally, delegates = self.roster.family(rank), self.tallies[rank.pid], sample.workers
        sample = sample._replace(helpers=tally.measure(family, ours, sockets, main=rank.pid))
        if delegates is None and stacks.waits_for_subprocess(sample.stack or ()):
            delegates = procfs.main_threads_children(rank.pid)[-1:]
        if delegates is not None:
            pids = [pid for root in delegates for pid in (root, *procfs.descendants(root))]
            sample = sample._replace(delegated=bytes_moved(pids, sockets, apart_from=rank.pid))
        attended = sample.attended or _at_the_terminal(family, sample.stack)
        opaque = sample.opaque or tally.opaque
        return sample._replace(network=tally.network, attended=attended, opaque=opaque)


def _at_the_terminal(family: Sequence[int], stack: Stack | None) -> bool:
    try:
        if os.tcgetpgrp(0) != os.getpgrp():
            return False
    except OSError:
        return False
    interactive = stack == () or stacks.at_prompt(stack or ())
    return interactive or any(map(procfs.blocked_on_terminal, family))
