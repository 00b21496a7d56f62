"""The kernel as a source of evidence: what each rank uses, and what it waits for."""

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
from .probes import Probe
from .roster import LocalRank, Roster
from .usage import UsageCounter

_MOST_AWAITED = 64  # Any more count only by what they add to the floors.


class Reading(NamedTuple):
    sample: Sample = Sample()
    status: str = ""  # of its main thread, as /proc has it
    wait: Wait = Wait()


class ProcSource:
    def __init__(self, roster: Roster, agent_endpoint: str) -> None:
        self.roster = roster
        self._agent_endpoint = agent_endpoint
        self.others_work = False  # those of the job's processes that are below no rank
        self._others = UsageCounter()
        self._others_meter = UsageMeter()
        self._readers: dict[int, _Reader] = {}
        self._is_reading = False

    async def read(self, ranks: Sequence[LocalRank]) -> list[Reading]:
        """If /proc holds us up, the ranks may be doing anything meanwhile."""
        loop = self.roster.loop
        found = None
        if not self._is_reading:
            self._is_reading = True
            self._readers = {r.pid: self._readers.get(r.pid) or _Reader(r) for r in ranks}
            read = partial(self._read, ranks, dict(self.roster.probes.by_pid), loop.now())
            found = await loop.within(timings.SOURCE_ANSWERS, read)
        return found or [Reading() for _ in ranks]

    def _read(
        self, ranks: Sequence[LocalRank], probes: Mapping[int, Probe], now: float
    ) -> list[Reading]:
        stores = {
            self._agent_endpoint,
            *(rank.probe_state.join.endpoint for rank in ranks if rank.probe_state.join),
        }
        ports = {addresses.clean(endpoint)[1] or 0 for endpoint in stores}
        still = [rank for rank in ranks if not rank.activity.is_plainly_working]
        connections = sockets.connections() if still else {}
        found = []
        for rank in ranks:
            family = self.roster.family(rank) if rank in still else []
            found.append(self._readers[rank.pid].read(family, probes, connections, ports))
        usage = None
        if still == list(ranks):
            tops = frozenset((*(rank.top for rank in ranks), *children.helpers))
            others = descendants(os.getpid(), tops)
            self._others.count_traffic(others, connections or {}, ports)
            usage = self._others.usage(others, probes)
        self.others_work = self._others_meter.works(now, usage)
        self._is_reading = False
        return found


class _Reader:
    """Of one rank."""

    def __init__(self, rank: LocalRank) -> None:
        self.rank, self.pid, self.tally = rank, rank.pid, UsageCounter()
        self._answers = 0  # samples in which native code on its main thread got bytes from a socket
        self._last = 0, 0, 0  # that thread's wake-ups, the process's traffic, and Python's part

    def read(
        self,
        family: list[int],
        probes: Mapping[int, Probe],
        connections: sockets.Connections | None,
        store_ports: set[int],
    ) -> Reading:
        """With no `family`, the rank is known to work, and only its CPU time is read."""
        pid, probe, stat = self.pid, self.rank.probe_state, procfs.stat(self.pid)
        self.rank.resident = stat.resident or self.rank.resident
        main = probe.answer.main or pid
        status = stat.status if main == pid else procfs.stat(pid, main).status
        own = Usage(stat.cpu, runnable=(main,) if status == "R" else ())
        if not family:
            return Reading(Sample(own=own, is_hidden=False), status)
        call = syscalls.of(pid, main)
        wait = wait_kinds.wait_of(pid, call, probe.stack or (), connections or {})
        others = [each for each in family if each != pid]
        self.tally.count_traffic([pid, *others], connections or {}, store_ports)
        threads = {main, *probe.answer.awaited_threads[:_MOST_AWAITED]}
        is_in_a_call = probe.answer.is_waiting or any(
            each.is_awaited for each in probe.record.pending
        )
        if not is_in_a_call:  # The first thread may be at work, while that one rests.
            threads.add(pid)
        processes = self._awaited_processes(wait, call, others)[:_MOST_AWAITED]
        awaited = [*((pid, each) for each in threads), *((each, each) for each in processes)]
        calls = {each: syscalls.of(*each) for each in awaited}
        if any(wait_kinds.is_at_a_prompt(each, calls[each, each]) for each in processes):
            wait = Wait(Awaited.PROMPT)
        moved = sum(map(self._moved_by_thread, threads)) + self._native_answers(wait)
        moved += sum(self._moved_by_process(each, probes.get(each)) for each in processes)
        # A flush shows no progress, however well it goes.
        is_hidden = wait.kind is Awaited.UNKNOWN or any(c.name == "sync" for c in calls.values())
        # Another safelaunch below us watches its own ranks, which may be on other hosts.
        is_hidden |= any(procfs.stat(each).name == SUPERVISOR_NAME for each in others)
        # Without a probe, short requests on a socket cannot be told from the end of a sleep.
        unprobed = {each for each in processes if each not in probes and procfs.is_python(each)}
        woken = [key for key in calls if not calls[key].has_deadline or key[0] in unprobed]
        sample = Sample(
            moved=moved,
            wakeups={key[1]: procfs.wakeups(*key) for key in woken},
            own=own,
            helpers=self.tally.usage(family, probes, rank=pid),
            is_hidden=is_hidden or connections is None or not procfs.io(pid).is_known,
        )
        return Reading(sample, status, wait)

    def _awaited_processes(
        self, wait: Wait, call: syscalls.Syscall, others: list[int]
    ) -> list[int]:
        if wait.kind is Awaited.LOADER:
            tops = (
                self.rank.probe_state.workers or others
            )  # Those that have no probe are not known.
        elif call.child:
            tops = [call.child]
        else:
            return others if wait.kind in wait_kinds.FOR_PROCESSES else []
        return [each for top in tops for each in (top, *descendants(top))]

    def _moved_by_thread(self, thread: int) -> int:
        on_sockets = self.rank.probe_state.socket_bytes.get(thread, 0)
        from_maps = procfs.stat(self.pid, thread).major_faults
        return procfs.io(self.pid, thread).total + from_maps + on_sockets

    def _moved_by_process(self, pid: int, probe: Probe | None) -> int:
        on_sockets = sum(probe.socket_bytes.values()) if probe else 0
        return procfs.io(pid).total + on_sockets + self.tally.traffic[pid]

    def _native_answers(self, wait: Wait) -> int:
        """No counter has a library's bytes by thread. But they end its wait on their socket."""
        pythons = sum(self.rank.probe_state.socket_bytes.values())
        last = self._last
        self._last = (procfs.wakeups(self.pid), self.tally.traffic[self.pid], pythons)
        was_woken, has_traffic, is_pythons = (
            now != before for now, before in zip(self._last, last)
        )
        on_a_socket = wait.kind in (Awaited.POLL, Awaited.ANSWER)
        self._answers += on_a_socket and was_woken and has_traffic and not is_pythons
        return self._answers
