"""Which of the job's processes are ranks: those that we started, or those that they started."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ..base import procfs
from ..judge.activity import Activity
from ..model.evidence import Stack
from .probes import Probes, Process
from .usage import Tally

_PARENT_FOLLOWS_WITHIN = 60  # seconds; a parent that fails later than this fails by itself


class Member:
    def __init__(self, number: int, top: int) -> None:
        self.number = number
        self.top = top  # the process that was started as this rank; a shell script, perhaps
        self.pid = top  # the one that trains
        self.process: Process | None = None
        self.code: int | None = None
        self.ended_at: float | None = None
        self.out_of_memory = False
        self.own_group: Stack = ()
        self.activity, self.tally = Activity(), Tally()

    @property
    def is_alive(self) -> bool:
        return self.ended_at is None or (self.pid != self.top and procfs.is_alive(self.pid))

    def follow(self, process: Process) -> None:
        if process.pid != self.pid:
            self.activity, self.tally = Activity(), Tally()
        self.pid, self.process = process.pid, process


class Roster:
    def __init__(self, probes: Probes, discovers: bool, top_is_launcher: bool) -> None:
        self.probes, self.discovers, self.top_is_launcher = probes, discovers, top_is_launcher
        self.slots: list[Member] = []
        self.found: dict[int, Member] = {}
        self._oom_kills = procfs.oom_kills()
        self._retired: set[int] = set()

    @property
    def ranks(self) -> list[Member]:
        found = sorted(self.found.values(), key=lambda member: member.number)
        if not found:
            return self.slots
        top, live = self.slots[0], [member for member in found if member.is_alive]
        if top.is_alive:  # between two groups of its own making, a script is the one to watch
            return found if live or self.top_is_launcher else self.slots
        long_ago = (top.ended_at or 0) - _PARENT_FOLLOWS_WITHIN
        if top.code and not any(
            member.code and (member.ended_at or 0) > long_ago for member in found
        ):
            return [top, *live]
        return found

    @property
    def top_is_rank(self) -> bool:
        return not self.found or self.slots[0].top in self.found

    def ended(self, pid: int, code: int | None, at: float) -> None:
        for member in (*self.slots, *self.found.values()):
            if member.top == pid and member.code is None:
                member.code = code
                closed = member.process and member.process.channel.closed_at
                if member.ended_at is None:
                    member.ended_at = closed if closed and at - closed < 2 else at
                member.out_of_memory = code == -9 and procfs.oom_kills() > self._oom_kills

    def refresh(self) -> None:
        if self.discovers:
            self._discover()
        for slot in self.slots:
            self._look_inside(slot)
        for pid, member in self.found.items():
            if member.code is None and member.process:
                self._check_on(pid, member.process)
        if all(member.is_alive for member in self.ranks):
            self._oom_kills = procfs.oom_kills()
        kept = {member.pid for member in (*self.slots, *self.found.values())}
        self.probes.forget(lambda process: process.pid in kept)
        self._retired &= self.probes.processes.keys()

    def _check_on(self, pid: int, process: Process) -> None:
        if pid in self.probes.reaped:
            self.ended(pid, *self.probes.reaped[pid])
        elif not process.channel.open and not procfs.is_alive(pid):
            stat = procfs.stat(pid)
            code = os.waitstatus_to_exitcode(stat.exit_status) if stat.status == "Z" else None
            self.ended(pid, code, self.probes.loop.now())

    def _look_inside(self, slot: Member) -> None:
        processes = self.probes.processes
        own, below = (
            processes.get(slot.top),
            [p for p in processes.values() if slot.top in p.ancestors],
        )
        if own and (own.join or self.discovers):
            slot.own_group = ()
            return slot.follow(own)
        joined = [process for process in below if process.join]
        live = [process for process in below if process.channel.open]
        rivals = {p.pid for p in live if p.join or p.spawned_as is not None}
        if joined and joined[0].join and len(rivals | {p.pid for p in joined[-1:]}) > 1:
            slot.own_group = slot.own_group or joined[0].join.stack
        candidates = [p for p in live if p.join] or ([own] if own and own.channel.open else live)
        if process := next(iter(candidates or joined[-1:]), None if slot.process else own):
            slot.follow(process)

    def _discover(self) -> None:
        processes = list(self.probes.processes.values())
        has_begun = self.top_is_launcher
        has_begun |= any(process.join or process.spawned_as is not None for process in processes)
        for process in processes if has_begun else ():
            number = None if process.pid in self._retired else self._number_of(process)
            if number is not None:
                if process.pid not in self.found:
                    self._admit(process, number)
                self.found[process.pid].number = number
                self.found[process.pid].follow(process)
            elif process.pid in self.found and process.channel.open and not process.join:
                self._retire([self.found[process.pid]])  # its parent has turned out to be the rank

    def _admit(self, process: Process, number: int) -> None:
        gone = [member for member in self.found.values() if not member.is_alive]
        if any(member.number == number for member in gone):  # a new trial, or a restart
            self._retire(gone)
        # A launcher's Python wrapper has its rank's variables too.
        wrappers = [self.found[pid] for pid in process.ancestors if pid in self.found]
        self._retire(m for m in wrappers if m.number == number and m.process and not m.process.join)
        self.found[process.pid] = Member(number, process.pid)
        for slot in self.slots:
            if slot.top == process.pid and slot.ended_at is not None:
                self.ended(slot.top, slot.code, slot.ended_at)

    def _retire(self, members: Iterable[Member]) -> None:
        for member in list(members):
            self._retired.add(self.found.pop(member.pid).pid)

    def _number_of(self, process: Process) -> int | None:
        above = [self.probes.processes[p] for p in process.ancestors if p in self.probes.processes]
        parent = next((each.join for each in above if each.join), None)
        if process.join:  # unless it is a rank's helper with a group of its own
            helps = parent and parent.state != "failed" and parent.endpoint != process.join.endpoint
            return None if helps else process.join.rank
        if not process.ancestors or any(p in self.found for p in process.ancestors[:-1]):
            return None
        if process.spawned_as is not None:
            for other in self.probes.processes.values():
                sibling = other.ancestors == process.ancestors and other.channel.open
                if sibling and other.join and other.spawned_as is not None:
                    return other.join.rank - other.spawned_as + process.spawned_as
            return None if parent else process.spawned_as
        variables = process.hello.variables
        if above and above[0].hello.variables == variables:
            return None
        rank, local_rank = (str(variables.get(name, "")) for name in ("RANK", "LOCAL_RANK"))
        if rank.isdecimal() and len(rank) < 10:
            return None if parent and parent.rank == int(rank) else int(rank)
        if local_rank.isdecimal() and len(local_rank) < 10 and int(local_rank) and parent:
            return parent.rank + int(local_rank)  # as Lightning starts them
        return None
