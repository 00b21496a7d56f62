"""The kernel as a source of evidence: the CPU time and bytes of each rank and of its helpers."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ..base import procfs, timings
from ..base.addresses import clean
from ..base.loop import Loop
from ..judge import stacks
from ..model.evidence import Stack
from ..model.observations import Sample, Usage
from .roster import LocalRank, Roster
from .usage import Sockets, Tally, bytes_moved


class ProcSource:
    def __init__(self, loop: Loop, roster: Roster) -> None:
        self.loop, self.roster = loop, roster
        self.tallies: dict[int, Tally] = {}
        self.others = Tally()  # of the job's processes that are below no rank
        self.others_usage: Usage | None = None
        self._is_reading = False

    async def poll(self, ranks: Sequence[LocalRank], samples: list[Sample], deep: bool) -> None:
        self.others_usage = None
        if self._is_reading:  # The last read hangs, so all that we could add stays unknown.
            return
        self.tallies = {rank.pid: self.tallies.get(rank.pid) or Tally() for rank in ranks}
        self._is_reading, threads = True, self.roster.probes.threads()
        read = await self.loop.within(
            timings.SOURCE_ANSWERS, lambda: self._read(ranks, list(samples), threads)
        )
        if read:
            samples[:], self.others_usage = read

    def _read(
        self, ranks: Sequence[LocalRank], samples: list[Sample], probe_threads: dict[int, int]
    ) -> tuple[list[Sample], Usage | None]:
        joins = [rank.probe.join for rank in ranks if rank.probe and rank.probe.join]
        sockets = Sockets(filter(None, (clean(join.endpoint)[1] for join in joins)))
        for at, rank in enumerate(ranks):
            samples[at] = sample = self._main_thread(rank.pid, samples[at])
            if not sample.advanced and rank.activity.needs_helpers:
                samples[at] = self._helpers(rank, sample, sockets, probe_threads)
        others = None
        if not any(sample.advanced for sample in samples):
            pids = procfs.descendants(os.getpid(), frozenset(rank.top for rank in ranks))
            others = self.others.measure(pids, probe_threads, sockets)
        self._is_reading = False
        return samples, others

    def _main_thread(self, pid: int, sample: Sample) -> Sample:
        stat, io = procfs.stat(pid, pid), procfs.io(pid, pid)
        backward = sum(procfs.stat(pid, each).cpu for each in self.tallies[pid].backward_threads)
        return sample._replace(
            status=stat.status,
            cpu=stat.cpu + backward,
            moved=sum(io or ()) + stat.major_faults,
            wakeups=procfs.wakeups(pid),
            opaque=sample.opaque or io is None,
        )

    def _helpers(
        self, rank: LocalRank, sample: Sample, sockets: Sockets, probe_threads: dict[int, int]
    ) -> Sample:
        family, tally, delegates = self.roster.family(rank), self.tallies[rank.pid], sample.workers
        usage = tally.measure(family, probe_threads, sockets, main=rank.pid)
        if delegates is None and stacks.waits_for_subprocess(sample.stack or ()):
            delegates = procfs.main_threads_children(rank.pid)[-1:]
        if delegates is not None:
            pids = [pid for root in delegates for pid in (root, *procfs.descendants(root))]
            sample = sample._replace(delegated=bytes_moved(pids, sockets, apart_from=rank.pid))
        return sample._replace(
            helpers=usage,
            network=tally.network,
            attended=sample.attended or _at_the_terminal(family, sample.stack),
            opaque=sample.opaque or tally.opaque,
        )


def _at_the_terminal(family: Sequence[int], stack: Stack | None) -> bool:
    try:
        if os.tcgetpgrp(0) != os.getpgrp():
            return False
    except OSError:
        return False
    interactive = stack == () or stacks.at_prompt(stack or ())
    return interactive or any(map(procfs.blocked_on_terminal, family))
