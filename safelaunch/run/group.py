"""The processes that one supervisor has started, from their start to their end."""

from __future__ import annotations

import os
import signal
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Optional

from ..base.errors import Refusal, exit_code
from ..base.loop import Loop
from ..judge import stacks
from ..model.evidence import GONE, SPINNING, UNKNOWN, WORKING, Condition, Error, Rank
from ..observe.observer import Observer
from ..observe.probes import POLL, Probes
from ..observe.roster import Member, Roster
from ..observe.sampler import Sampler
from ..plan.plan import ALONE, SRUN, TORCHRUN, Plan
from ..process import children, streams
from ..process.signals import EVERYBODY, OUR_GROUP, Arrival
from . import ending

_LEAST_INTERVAL = 0.4  # seconds; CPU time is counted too coarsely for less


class State(NamedTuple):
    ranks: tuple[Rank, ...] = ()
    code: Optional[int] = None  # once all that we started has ended
    busy: bool = False
    collectives: int = 0
    bound: bool = False  # a rank has begun a rendezvous, so the copies share one fate
    script_decides: bool = False  # the script's own launcher may outlive or replace a failed rank
    world: int = 0  # as a launcher has told its ranks
    stopping: int = 0


class Group:
    def __init__(self, loop: Loop, plan: Plan, host: str, runs_launcher: bool) -> None:
        self.loop, self.plan, self.probes = loop, plan, Probes(loop)
        multiplied = plan.launch.ours and plan.launch.world > 1
        discovers = plan.via in (ALONE, TORCHRUN) or not multiplied
        self.roster = Roster(self.probes, discovers, runs_launcher or plan.via == TORCHRUN)
        self.sampler = Sampler(self.probes, self.roster)
        self.observer = Observer(self.sampler, host)
        self.outputs: list[streams.Output] = []
        self.latest = State()
        self._sampled_at = loop.now()
        self._fault: Refusal | None = None
        self._leftovers: ending.Leftovers | None = None

    def start(self, argv: Sequence[str], envs: Sequence[Mapping[str, str]], logs: str) -> None:
        is_launcher = self.plan.via in (SRUN, TORCHRUN)
        for number, env in enumerate(envs, self.plan.first_rank):
            outputs = streams.capture(self.loop, number, logs) if logs and not is_launcher else {}
            given = {fd: output.write_end for fd, output in outputs.items()}
            if number > self.plan.first_rank or (number and self.plan.launch.ours):
                given[0] = os.open(os.devnull, os.O_RDONLY)
            elif is_launcher and os.isatty(0):
                given[0] = streams.pump_terminal(self.loop)
            self.outputs += outputs.values()
            self.roster.slots.append(Member(number, children.spawn(argv, env, given, is_launcher)))
            for fd in given.values():
                os.close(fd)

    def fail_to_start(self, fault: Refusal) -> None:
        self._fault = fault

    def reap(self) -> None:
        for pid, code in children.reap().items():
            self.roster.ended(pid, code, self.loop.now())
            tops = (member.top for member in (*self.roster.slots, *self.roster.ranks))
            self.probes.news |= pid in tops or bool(self._leftovers)

    @property
    def code(self) -> int | None:
        """That of the first to fail, once all have ended."""
        if self._fault:
            return self._fault.code
        slots = self.roster.slots
        if any(slot.is_alive for slot in slots):
            return None
        failed = sorted((slot for slot in slots if slot.code), key=lambda slot: slot.ended_at or 0)
        if failed:
            return exit_code(failed[0].code or 0)
        return None if any(member.is_alive for member in self.roster.ranks) else 0

    @property
    def parents_code(self) -> int | None:
        """A code that the script chose for itself, when a rank that it had started failed."""
        chose = not self.roster.top_is_rank and not self.roster.top_is_launcher
        return self.code if chose and self.code and 1 < self.code < 128 else None

    def look(self, deep: bool = False) -> State:
        self.latest = self._look(deep)
        return self.latest

    def _look(self, deep: bool) -> State:
        self._catch_up()
        if self._fault:
            error = Error("", str(self._fault))
            rank = Rank(self.plan.first_rank, Condition(GONE, code=self._fault.code, error=error))
            return State((rank._replace(host=self.observer.host, left_at=0),), self._fault.code)
        if self.plan.via == SRUN:
            return State(code=self.code)
        for output in self.outputs:
            output.tend()
        if self.loop.now() - self._sampled_at >= _LEAST_INTERVAL and self.code is None:
            self._sampled_at = self.loop.now()
            self.sampler.sample(deep)
            if self.probes.news:  # a rank has ended meanwhile
                self._catch_up()
        state = self._state(tuple(map(self.observer.rank, self.roster.ranks)))
        if state.code == 0:
            self._leftovers = self._leftovers or ending.Leftovers(self.sampler)
            if not self._leftovers.are_done():
                return state._replace(code=None)
            self.kill()
        return state

    def _catch_up(self) -> None:
        if self.probes.news:
            self.probes.drain()
            self.probes.news = False
        self.roster.refresh()

    def _state(self, ranks: tuple[Rank, ...]) -> State:
        processes = [member.process for member in self.roster.ranks if member.process]
        counts = [sum(process.leaving.sequences) for process in processes if process.leaving]
        told = processes[0].hello.variables if processes and self.roster.found else {}
        restarts = told.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
        world = str(told.get("WORLD_SIZE", "")) if self.roster.top_is_launcher else ""
        has_parent = not self.roster.top_is_rank
        conditions = [rank.condition for rank in ranks]
        states = {condition.state for condition in conditions}
        return State(
            ranks,
            self.code,
            bool(states & {WORKING, SPINNING, UNKNOWN}) or any(c.helped for c in conditions),
            0 if states == {WORKING} else max([self.sampler.collectives, *counts]),
            any(c.join or (c.shape and c.shape.distributed) for c in conditions),
            has_parent and not self.code and (restarts or not self.roster.top_is_launcher),
            int(world) if world.isdecimal() and len(world) < 10 else 0,
        )

    def last_words(self, state: State, culprits: Collection[int], is_ending: bool) -> State:
        if self.plan.via == SRUN or self._fault:
            return state
        from ..observe import final_stacks

        members = self.roster.ranks
        ranks = [self.observer.rank(member, in_detail=True) for member in members]
        return state._replace(
            ranks=final_stacks.gather(self.sampler, members, ranks, culprits, is_ending)
        )

    def is_being_debugged(self) -> bool:
        """Or at Python's own prompt, where no frame is running."""
        processes = [m.process for m in self.roster.ranks if m.process and m.is_alive]
        self.probes.ask(processes, POLL, 0.3)
        answers = [
            p.answer for p in processes if p.answer and not p.owes_an_answer and not p.leaving
        ]
        return any(not answer.stack or stacks.in_debugger(answer.stack) for answer in answers)

    def _addressees(self, number: int) -> list[int]:
        return ending.addressees(self.roster, number, self.plan.via == TORCHRUN)

    def forward(self, arrival: Arrival) -> None:
        pids = [] if arrival.reached == EVERYBODY else self._addressees(arrival.number)
        if arrival.reached == OUR_GROUP:
            pids = [pid for pid in pids if not _in_our_group(pid)]
        children.send(pids, arrival.number)

    def end(self, patience: float, grace: float) -> None:
        if self.plan.via != SRUN and children.alive():
            awaited = [*self.roster.ranks, *self.roster.slots * (self.plan.via != TORCHRUN)]
            targets = self._addressees(signal.SIGTERM) if patience else []
            ending.end(self.sampler, targets, patience, grace if patience else 0, awaited)
        self.kill()

    def kill(self) -> None:
        children.kill_all(reaper=self.reap)

    def close(self) -> None:
        self.kill()
        for output in self.outputs:
            output.close()
        self.outputs.clear()
        self.probes.close()


def _in_our_group(pid: int) -> bool:
    try:
        return os.getpgid(pid) == os.getpgrp()
    except OSError:
        return True
