"""The kernel as a source of evidence: the CPU time and bytes of each rank, and what it waits for.

The observer calls `ProcSource.read` once for each sample. The result has running totals, in which
judge/life.py looks for signs of life. Two kinds of activity are kept apart:

- Any byte or wake-up counts if it is the main thread's (the one that trains), or that of a thread
  or process that the main thread waits for. Those are the "awaited" ones.
- The rank's other threads and processes, its "helpers", count only above a minimum rate.

Some facts come from the probes (safelaunch's code inside each Python process), since /proc lacks
them. A rank's "family" is all of its processes.

The roster lists which of this supervisor's processes are ranks.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ..base import addresses, procfs, timings
from ..base.procfs import descendants
from ..judge.life import Sample, Usage, UsageMeter
from ..model import Awaited, Wait
from ..process import children
from ..process.guard import SUPERVISOR_NAME
from . import sockets, syscalls, wait_kinds
from .probes import Probe, ProbeState
from .roster import LocalRank, Roster
from .usage import UsageCounter

# The most awaited threads, and the most awaited processes, that are followed one by one for a rank.
# Any more count only as helpers.
_MOST_AWAITED = 64


class Reading(NamedTuple):
    """What the kernel shows of one rank. The defaults mean that it may be doing anything."""

    sample: Sample = Sample()
    status: str = ""  # the main thread's status letter in /proc, such as "R" or "S"
    wait: Wait = Wait()  # what the main thread waits for


class ProcSource:
    """Reads /proc and the kernel's TCP counters for all of a supervisor's ranks."""

    def __init__(self, roster: Roster, agent_endpoint: str) -> None:
        self.roster = roster
        self._agent_endpoint = agent_endpoint  # where our torchrun meets the others, if we run one
        self.others_work = False  # Processes of the job that are not below any rank are working.
        self._others_counter = UsageCounter()
        self._others_meter = UsageMeter()
        self._readers: dict[int, _RankReader] = {}  # by the rank's pid
        self._is_reading = False  # A thread is still in `_read`.

    async def read(self, ranks: Sequence[LocalRank]) -> list[Reading]:
        """Return a reading of each rank.

        Reading /proc can block, so it is done in a thread. If that is late, or the previous one has
        still not finished, the readings are empty: the ranks may be doing anything meanwhile.
        """
        loop = self.roster.loop
        readings = None
        if not self._is_reading:
            self._is_reading = True
            self._readers = {
                rank.pid: self._readers.get(rank.pid) or _RankReader(rank) for rank in ranks
            }
            read = partial(self._read, ranks, dict(self.roster.probes.by_pid), loop.now())
            readings = await loop.within(timings.SOURCE_ANSWERS, read)
        return readings or [Reading() for _ in ranks]

    def _read(
        self, ranks: Sequence[LocalRank], probes: Mapping[int, Probe], now: float
    ) -> list[Reading]:
        """Read each rank, and update `others_work`. This runs in a thread."""
        store_ports = self._store_ports(ranks)
        in_doubt = [rank for rank in ranks if not rank.activity.is_plainly_working]
        connections = sockets.connections() if in_doubt else {}
        readings = []
        for rank in ranks:
            family = self.roster.family(rank) if rank in in_doubt else []
            readings.append(self._readers[rank.pid].read(family, probes, connections, store_ports))

        # The job's other processes matter only while no rank is plainly working.
        others_usage = None
        if len(in_doubt) == len(ranks):
            excluded = frozenset((*(rank.top for rank in ranks), *children.helpers))
            others = descendants(os.getpid(), excluded)
            self._others_counter.count_traffic(others, connections or {}, store_ports)
            others_usage = self._others_counter.usage(others, probes)
        self.others_work = self._others_meter.works(now, others_usage)
        self._is_reading = False
        return readings

    def _store_ports(self, ranks: Sequence[LocalRank]) -> set[int]:
        """Return the ports of torch's rendezvous stores, whose traffic is no sign of life."""
        endpoints = {self._agent_endpoint}
        for rank in ranks:
            if join := rank.probe_state.join:
                endpoints.add(join.endpoint)
        return {port or 0 for _, port in map(addresses.clean, endpoints)}


class _SocketCounters(NamedTuple):
    """The running totals from which a native library's use of a socket is inferred."""

    wakeups: int = 0  # of the process's first thread
    tcp_bytes: int = 0  # of the whole process, by the kernel
    python_bytes: int = 0  # those that went through Python's sockets, by the probe


class _RankReader:
    """Reads one rank, and keeps its running totals from one sample to the next."""

    def __init__(self, rank: LocalRank) -> None:
        self.rank = rank
        self.pid = rank.pid
        self._counter = UsageCounter()
        self._native_receives = 0  # see `_count_native_receives`
        self._socket_counters = _SocketCounters()  # as of the last full reading

    def read(
        self,
        family: list[int],
        probes: Mapping[int, Probe],
        connections: sockets.Connections | None,
        store_ports: set[int],
    ) -> Reading:
        """Return a reading of the rank, and note its memory in `rank.resident`.

        An empty `family` means that the rank is known to be working, so that only its CPU time is
        read. `connections` is None if the kernel does not list them.
        """
        pid = self.pid
        probe = self.rank.probe_state
        stat = procfs.stat(pid)
        self.rank.resident = stat.resident or self.rank.resident
        main_thread = probe.answer.main or pid
        status = stat.status if main_thread == pid else procfs.stat(pid, main_thread).status
        own_usage = Usage(stat.cpu, runnable=(main_thread,) if status == "R" else ())
        if not family:
            return Reading(Sample(own=own_usage, is_hidden=False), status)

        main_call = syscalls.of(pid, main_thread)
        wait = wait_kinds.wait_of(pid, main_call, probe.stack or (), connections or {})
        relatives = [process for process in family if process != pid]
        self._counter.count_traffic([pid, *relatives], connections or {}, store_ports)

        threads = self._awaited_threads(probe, main_thread)
        processes = self._awaited_processes(wait, main_call, relatives)[:_MOST_AWAITED]
        # The system call of each awaited thread, by pid and thread. Of a process, the first counts.
        calls = {(pid, thread): syscalls.of(pid, thread) for thread in threads}
        calls |= {(process, process): syscalls.of(process, process) for process in processes}
        if any(
            wait_kinds.is_at_a_prompt(process, calls[process, process]) for process in processes
        ):
            wait = Wait(Awaited.PROMPT)

        moved = sum(self._bytes_of_thread(thread) for thread in threads)
        moved += self._count_native_receives(wait)
        moved += sum(self._bytes_of_process(process, probes.get(process)) for process in processes)
        may_work_unseen = _may_work_unseen(wait, calls, relatives)
        sample = Sample(
            moved=moved,
            wakeups=_count_wakeups(calls, processes, probes),
            own=own_usage,
            helpers=self._counter.usage(family, probes, rank_pid=pid),
            is_hidden=may_work_unseen or connections is None or not procfs.io(pid).is_known,
        )
        return Reading(sample, status, wait)

    def _awaited_threads(self, probe: ProbeState, main_thread: int) -> set[int]:
        """Return the kernel's ids of the main thread, and of the threads that it waits for."""
        threads = {main_thread, *probe.answer.awaited_threads[:_MOST_AWAITED]}
        has_awaited_call = any(call.is_awaited for call in probe.record.pending)
        if not probe.answer.is_waiting and not has_awaited_call:
            # The process's first thread may be at work while another one, which trains, is idle.
            threads.add(self.pid)
        return threads

    def _awaited_processes(
        self, wait: Wait, call: syscalls.Syscall, relatives: list[int]
    ) -> list[int]:
        """Return those of the rank's other processes for which the main thread may be waiting."""
        if wait.kind is Awaited.LOADER:
            # Workers that have no probe are not known, and then any process may be one.
            awaited = self.rank.probe_state.worker_pids or relatives
        elif call.child:
            awaited = [call.child]
        elif wait.kind in wait_kinds.FOR_PROCESSES:
            return relatives
        else:
            return []
        return [process for parent in awaited for process in (parent, *descendants(parent))]

    def _bytes_of_thread(self, thread: int) -> int:
        """Return a total that rises whenever a thread of the rank reads or writes anything."""
        on_sockets = self.rank.probe_state.socket_bytes.get(thread, 0)
        reads_of_mapped_files = procfs.stat(self.pid, thread).major_faults
        return procfs.io(self.pid, thread).total + reads_of_mapped_files + on_sockets

    def _bytes_of_process(self, pid: int, probe: Probe | None) -> int:
        """Return a total that rises whenever a process reads or writes anything."""
        on_sockets = probe.total_socket_bytes if probe else 0
        return procfs.io(pid).total + on_sockets + self._counter.traffic[pid]

    def _count_native_receives(self, wait: Wait) -> int:
        """Update and return the number of samples in which native code got bytes from a socket.

        No counter gives a native library's socket bytes by thread. So we infer that they were the
        main thread's if it waits on a socket, has been woken, and the process has had traffic that
        did not go through Python's sockets.
        """
        before = self._socket_counters
        now = _SocketCounters(
            wakeups=procfs.wakeups(self.pid),
            tcp_bytes=self._counter.traffic[self.pid],
            python_bytes=self.rank.probe_state.total_socket_bytes,
        )
        self._socket_counters = now
        if (
            wait.kind in (Awaited.POLL, Awaited.ANSWER)
            and now.wakeups != before.wakeups
            and now.tcp_bytes != before.tcp_bytes
            and now.python_bytes == before.python_bytes
        ):
            self._native_receives += 1
        return self._native_receives


def _may_work_unseen(
    wait: Wait, calls: Mapping[tuple[int, int], syscalls.Syscall], relatives: list[int]
) -> bool:
    """Return whether a rank may be making progress that no counter would show."""
    if wait.kind is Awaited.UNKNOWN:
        return True
    # A flush to disk shows no progress, however well it goes.
    if any(call.name == "sync" for call in calls.values()):
        return True
    # Another safelaunch below us watches its own ranks, which may be on other hosts.
    return any(procfs.stat(pid).name == SUPERVISOR_NAME for pid in relatives)


def _count_wakeups(
    calls: Mapping[tuple[int, int], syscalls.Syscall],
    awaited_processes: list[int],
    probes: Mapping[int, Probe],
) -> dict[int, int]:
    """Return the wake-ups so far of each awaited thread for which a wake-up is a sign of life.

    A wait that has a timeout ends by itself, so waking from it shows nothing. The exception is a
    Python process without a probe, whose short requests on a socket cannot be told from the end of
    a sleep.
    """
    unprobed = {pid for pid in awaited_processes if pid not in probes and procfs.is_python(pid)}
    return {
        thread: procfs.wakeups(pid, thread)
        for (pid, thread), call in calls.items()
        if not call.has_deadline or pid in unprobed
    }
