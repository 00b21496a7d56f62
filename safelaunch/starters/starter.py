"""What a supervisor needs of whatever starts its ranks, for the length of one attempt."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ..base import console
from ..base.loop import Loop
from ..judge import outcomes
from ..link.link import Link
from ..model.evidence import Evidence, Launch, NodeState
from ..observe.probes import Probes
from ..observe.roster import LocalRank, Roster
from ..plan.request import Request
from ..plan.variables import Endpoint, Note, Run
from ..process import children, streams
from ..process.signals import Arrival


class Invocation(NamedTuple):
    argv: list[str]
    envs: list[dict[str, str]]  # one for each process
    notes: Sequence[Note] = ()


class Starter(ABC):
    is_launcher = False  # What it starts is no rank, and gets a process group of its own.
    restarts_with_peers = False  # Having succeeded, it may yet be told to start again.

    def __init__(self, loop: Loop, request: Request, link: Link, probes: Probes) -> None:
        self.loop, self.request, self.link = loop, request, link
        self.launch = request.plan.launch._replace(probed=not request.settings.no_probe)
        multiplies = self.launch.ours and self.launch.world > 1 and not self.is_launcher
        top_is_launcher = self.is_launcher or request.command.is_launcher
        self.roster = Roster(probes, not multiplies, top_is_launcher)
        self._outputs: list[streams.Output] = []

    @staticmethod
    @abstractmethod
    def find_endpoint(request: Request) -> Endpoint:
        """Where the ranks are to meet, if no other supervisor has a say. This blocks."""

    @staticmethod
    @abstractmethod
    def invocation(request: Request, run: Run) -> Invocation: ...

    @abstractmethod
    async def prepare(self, run: Run, stop: Callable[[], object]) -> tuple[Endpoint, str]:
        """Open the link and settle the endpoint. It also gives the leader's run id, if any."""

    @abstractmethod
    async def start(self, run: Run) -> Mapping[str, str]:
        """Gives the variables that a report is to show."""

    @abstractmethod
    async def look(self, deep: bool) -> NodeState: ...

    async def describe(
        self, state: NodeState, culprits: Collection[int], ending: bool
    ) -> NodeState:
        """The same state, with the stacks that are not taken every second."""
        return state

    @abstractmethod
    async def forward(self, arrival: Arrival) -> bool:
        """Pass a signal on to the ranks. Says whether it was a Ctrl-C that a debugger took."""

    @abstractmethod
    def peers_are_done(self) -> bool:
        """Given that all that we started has ended: no more is to be heard from any peer."""

    async def end(self, patience: float, grace: float) -> None:  # noqa: B027
        """End the ranks that no peer of ours supervises."""

    async def after_peers_have_ended(self, evidence: Evidence) -> None:  # noqa: B027
        pass

    def retry(self, code: int) -> Request | None:
        """If the code means that no rank could be started: another way to try, or a `Refusal`."""
        return None

    def launched(self) -> Launch:
        return self.launch

    @property
    def code(self) -> int | None:
        """That of the first process to fail, once all have ended."""
        started = self.roster.started
        if any(rank.is_alive for rank in started):
            return None
        code = outcomes.first_failure((rank.ended_at or 0, rank.code or 0) for rank in started)
        return None if not code and self.roster.live else code

    @property
    def parents_code(self) -> int | None:
        """That of a script which has started the ranks, and is none of them."""
        return None if self.roster.top_is_rank or self.roster.top_is_launcher else self.code

    @property
    def may_outlast_its_ranks(self) -> bool:
        """A launcher on this host may wait on when its ranks have gone, or start them again."""
        return self.roster.top_is_launcher and self.request.plan.is_local

    async def spawn(self, invocation: Invocation, logs: str = "") -> None:
        plan = self.request.plan
        for number, env in enumerate(invocation.envs, plan.first_rank):
            given = {}
            if logs:
                log = await self.loop.in_thread(partial(streams.open_log, number, logs))
                for stream in (console.stdout, console.stderr):
                    self._outputs.append(output := streams.Output(self.loop, number, stream, log))
                    given[stream.fd] = output.write_end
            if number > plan.first_rank or (number and plan.launch.ours):
                given[0] = os.open(os.devnull, os.O_RDONLY)
            elif self.is_launcher and os.isatty(0):
                given[0] = streams.pump_terminal(self.loop)
            pid = children.spawn(invocation.argv, env, given, self.is_launcher)
            self.roster.started.append(LocalRank(number, pid))
            for fd in given.values():
                os.close(fd)

    def reap(self) -> None:
        roster = self.roster
        for pid, code in children.reap().items():
            roster.ended(pid, code, self.loop.now())
            # Once the job has succeeded, we wait only for what it left behind.
            if pid in (rank.top for rank in (*roster.started, *roster.ranks)) or self.code == 0:
                self.loop.post(roster.probes.catch_up)

    async def kill(self) -> None:
        if children.alive():
            await self.loop.in_thread(partial(children.kill_all, reaps=False))
        self.reap()

    async def close(self) -> None:
        await self.kill()
        while self._outputs:
            self._outputs.pop(0).close()
        self.roster.probes.close()
