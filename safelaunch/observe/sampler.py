"""Takes the samples from which a rank's activity is judged."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ..base import procfs
from ..base.addresses import clean
from ..judge import recorder, stacks
from ..judge.activity import Meter, Sample
from ..model.evidence import IDLE, SPINNING, WAITING, WORKING, Stack
from . import script_text
from .probes import DEEP_POLL, POLL, RECORDER, Probes, Process
from .roster import Member, Roster
from .usage import Sockets, Tally, bytes_moved

_PATIENCE = 0.2  # a later answer still counts, at the next sample


class Reading:
    """What has been made of one probe's answers so far."""

    def __init__(self) -> None:
        self.answers = 0
        self.fresh = False
        self.sequences: tuple[int, ...] = ()
        self.status: dict[str, object] | None = None
        self.worker: Process | None = None  # the DataLoader worker that it waits for


class Sampler:
    def __init__(self, probes: Probes, roster: Roster) -> None:
        self.probes, self.roster = probes, roster
        self.readings: dict[int, Reading] = {}
        self.others_work = False  # the job's processes that are below no rank
        self.collectives = 0  # the most that any rank has issued
        self._others, self._others_meter = Tally(), Meter()

    def sample(self, deep: bool) -> None:
        live = [member for member in self.roster.ranks if member.is_alive]
        self.readings = {m.pid: self.readings.get(m.pid) or Reading() for m in live}
        processes = [member.process for member in live if member.process]
        self.probes.ask(processes, DEEP_POLL if deep else POLL, _PATIENCE)
        ports = (clean(process.join.endpoint)[1] for process in processes if process.join)
        sockets = Sockets(filter(None, ports))
        for member in live:
            member.activity.update(self._sample(member, sockets))
        self._sample_others(live, sockets)
        if deep:
            self.probes.ask(filter(None, map(self._due_for_a_dump, live)), RECORDER, 2 * _PATIENCE)

    def family(self, member: Member) -> list[int]:
        others = frozenset(each.top for each in self.roster.ranks if each is not member)
        root = member.top if member.ended_at is None else member.pid
        return [root, *procfs.descendants(root, others)]

    def probe_threads(self) -> dict[int, int]:
        return {pid: process.thread for pid, process in self.probes.processes.items()}

    def _sample(self, member: Member, sockets: Sockets) -> Sample:
        pid, process, reading = member.pid, member.process, self.readings[member.pid]
        advanced = bool(process and self._read(process, reading))
        stat, io = procfs.stat(pid, pid), procfs.io(pid, pid)
        sample = Sample(
            self.probes.loop.now(),
            advanced=advanced,
            status=stat.status,
            cpu=stat.cpu + sum(procfs.stat(pid, t).cpu for t in member.tally.backward_threads),
            moved=sum(io or ()) + stat.major_faults,
            wakeups=procfs.wakeups(pid),
            joining=bool(process and process.join and process.join.state == "joining"),
            opaque=io is None or any(p.is_safelaunch for p in self.probes.processes.values()),
        )
        answer = process.answer if process and reading.fresh else None
        if advanced:  # the usual case in training, and the cheapest
            return sample._replace(stack=answer and answer.stack)
        stack = answer and script_text.annotate(answer.stack)
        sample = sample._replace(stack=stack, attended=bool(answer and answer.debugger))
        if process and process.join:
            calls = process.record.pending if process.record and process.record_is_current else ()
            queued = any(call.queued for call in calls[:1])
            sample = sample._replace(pending=self._pending(process, reading), queued=queued)
        if member.activity.busy and member.activity.state != WAITING:
            return sample
        family = self.family(member)
        helpers = member.tally.measure(family, self.probe_threads(), sockets, main=pid)
        return sample._replace(
            helpers=helpers,
            network=member.tally.network,
            delegated=self._delegated(member, stack or (), sockets),
            attended=sample.attended or _at_the_terminal(family, stack),
            opaque=sample.opaque or member.tally.opaque,
        )

    def _read(self, process: Process, reading: Reading) -> bool:
        """Take in a new answer, and say whether the collective counters have moved."""
        reading.fresh, reading.answers = process.answers != reading.answers, process.answers
        if not reading.fresh or not (answer := process.answer):
            return False
        advanced = answer.sequences != reading.sequences
        advanced |= None not in (answer.status, reading.status) and answer.status != reading.status
        reading.sequences, reading.status = answer.sequences, answer.status
        self.collectives = max(self.collectives, sum(answer.sequences))
        process.record_is_current &= not advanced
        return advanced

    def _pending(self, process: Process, reading: Reading) -> str:
        if not process.record_is_current:
            backends = recorder.pending_backends(reading.status) if reading.status else {"?"}
        else:
            backends = (
                {call.backend for call in process.record.pending} if process.record else {"?"}
            )
        return "nccl" if "nccl" in backends else next(iter(backends), "")

    def _due_for_a_dump(self, member: Member) -> Process | None:
        """A dump holds the GIL and may spoil a CUDA graph's capture, so the rank must be still."""
        process, activity = member.process, member.activity
        if not process or not process.join or process.join.state != "done":
            return None
        if activity.state not in (WAITING, IDLE, SPINNING):
            process.record_is_current = False
        spins_on_gloo = self._pending(process, self.readings[member.pid]) == "gloo"
        still = activity.state in (WAITING, IDLE) or (activity.state == SPINNING and spins_on_gloo)
        return process if still and not process.record_is_current else None

    def _delegated(self, member: Member, stack: Stack, sockets: Sockets) -> int | None:
        reading = self.readings[member.pid]
        reading.worker = None
        if stacks.waits_for_loader(stack):
            below = [p for p in self.probes.processes.values() if member.pid in p.ancestors]
            self.probes.ask(below, POLL, _PATIENCE)
            workers = [p for p in below if p.answer and stacks.is_loader_worker(p.answer.stack)]
            stuck = [p for p in workers if p.answer and not stacks.awaits_an_index(p.answer.stack)]
            reading.worker = next(iter(stuck or [p for p in below if p.owes_an_answer]), None)
            roots = [worker.pid for worker in workers]
        elif stacks.waits_for_subprocess(stack):
            roots = [int(pid) for pid in procfs.read(_CHILDREN.format(member.pid)).split()[-1:]]
        else:
            return None
        pids = [pid for root in roots for pid in (root, *procfs.descendants(root))]
        return bytes_moved(pids, sockets, apart_from=member.pid)

    def _sample_others(self, live: Sequence[Member], sockets: Sockets) -> None:
        usage = None
        if not any(member.activity.state == WORKING for member in live):
            pids = procfs.descendants(os.getpid(), frozenset(member.top for member in live))
            usage = self._others.measure(pids, self.probe_threads(), sockets)
        self.others_work = self._others_meter.works(self.probes.loop.now(), usage)
        self.others_work |= bool(usage and self._others.opaque)


_CHILDREN = "/proc/{0}/task/{0}/children"  # of the main thread, youngest last


def _at_the_terminal(family: Sequence[int], stack: Stack | None) -> bool:
    try:
        if os.tcgetpgrp(0) != os.getpgrp():
            return False
    except OSError:
        return False
    interactive = stack == () or stacks.at_prompt(stack or ())
    return interactive or any(map(procfs.blocked_on_terminal, family))
