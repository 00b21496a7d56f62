"""What a supervisor needs of the processes that it has started, for the length of one attempt."""

from __future__ import annotations

from functools import partial

from ..base import timings
from ..base.console import say
from ..base.launch import Starts
from ..base.types import Callback
from ..base.words import duration
from ..link.link import Link
from ..model import DetailRequest, Evidence, NodeState, ProfileSummary
from ..observe.probes import Probes
from ..observe.roster import Roster
from ..plan import Request
from ..process import children
from ..process.children import kill_all
from ..process.signals import Arrival
from ..starters.starter import Starter


class Watcher:
    """Its defaults are those for ranks that are all its peers' to supervise."""

    def __init__(self, starter: Starter, link: Link) -> None:
        self.starter = starter
        self.link = link
        self.loop, self.request, self.launch = starter.loop, starter.request, starter.launch
        self.starts = self.request.plan.starts
        multiplies = self.launch.ours and self.launch.world > 1 and not self.starts.is_our_launcher
        self.roster = Roster(
            Probes(self.loop, starter.listener, starter.logs),
            tops=enumerate(starter.pids, self.request.plan.first_rank),
            discovers=not multiplies,
            starts=self.starts,
        )

    async def look(self) -> NodeState:
        raise NotImplementedError

    async def describe(self, state: NodeState, inquiry: DetailRequest) -> NodeState:
        """The same state, with the stacks that are not taken every second."""
        return state

    def profiles(self, with_lines: bool = True) -> tuple[ProfileSummary, ...]:
        found = (rank.profile.summary(rank.number, with_lines) for rank in self.roster.ranks)
        return tuple(each for each in found if any(each.recent.counts))

    async def forward(self, arrival: Arrival) -> bool:
        """Pass a signal on to the ranks. Says whether it was a Ctrl-C that a debugger took."""
        raise NotImplementedError

    def peers_are_done(self) -> bool:
        """Given that all that we started has ended: no more is to be heard from any peer."""
        raise NotImplementedError

    async def end(self, patience: float, grace: float) -> None:
        """End the ranks that no peer of ours supervises."""

    async def after_peers_have_ended(self, evidence: Evidence) -> None:
        """End whatever had to outlive them."""

    async def retry(self, code: int) -> Request | None:
        """If the code means that no rank could be started: another way to try, or a `Refusal`."""

    @property
    def code(self) -> int | None:
        """That of the first process to fail, once all have ended."""
        if any(rank.is_alive for rank in self.roster.started):
            return None
        return self.roster.code or (None if self.roster.live else 0)

    @property
    def parents_code(self) -> int | None:
        """Return the exit code of a script that has started the ranks, once it has ended."""
        is_a_parent = self.roster.has_ranks_below_top and not self.starts.is_any_launcher
        return self.code if is_a_parent else None

    def reap(self) -> None:
        roster = self.roster
        for pid, code in children.reap().items():
            roster.ended(pid, code, self.loop.now())
            # Once the job has succeeded, we wait only for what it left behind.
            if pid in (rank.top for rank in roster.known) or self.code == 0:
                self.loop.post(roster.probes.catch_up)

    async def kill(self) -> None:
        if children.alive(spared := frozenset(children.notification_senders)):
            await self.loop.in_thread(partial(kill_all, spared, reaps=False))
        self.reap()

    async def await_killed_ranks(self, is_stopping: Callback) -> None:
        """Before a restart, wait for killed processes to exit. They may still hold GPU memory."""

        def are_gone() -> bool:
            return not children.of_the_job()

        if self.request.plan.starts is not Starts.SRUN and not are_gone():
            limit = timings.MEMORY_IS_RELEASED
            say(f"waiting up to {duration(limit)} for the killed processes to exit, to restart")
            await self.loop.poll(lambda: are_gone() or is_stopping(), limit)

    async def close(self, has_succeeded: bool) -> None:
        """Nothing is killed that a successful job has left behind."""
        if not has_succeeded:
            await self.kill()
        self.starter.close()
        self.roster.probes.close()
