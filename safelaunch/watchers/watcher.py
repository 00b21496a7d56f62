"""The base class of the watchers: what a supervisor does with the processes that it has started.

run/attempts.py makes a watcher for each attempt (one start of the ranks), and closes it. The relay
task of process/signals.py calls `forward`. The other coroutines run in the supervisor's main task.

The probe is the code inside each rank that answers the supervisor. A peer is another supervisor of
the job, which has linked to this one. The roster lists which of our processes are ranks.

A rank's profile is the record of how it spends its time, from which the job's pace is worked out.
The starter spawns the processes of an attempt.
"""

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
    """Samples, signals and ends the processes of one attempt.

    `describe` and `end` do nothing by default, which suits a supervisor with no ranks of its own.
    """

    def __init__(self, starter: Starter, link: Link) -> None:
        self.starter = starter
        self.link = link
        self.loop = starter.loop
        self.request = starter.request
        self.launch = starter.launch
        self.starts = self.request.plan.starts
        self.probes = Probes(self.loop, starter.listener, starter.logs)
        # Unless we have started each of several ranks, they must be looked for below our children.
        has_started_each_rank = (
            self.launch.ours and self.launch.world > 1 and not self.starts.is_our_launcher
        )
        self.roster = Roster(
            self.probes,
            tops=enumerate(starter.pids, self.request.plan.first_rank),
            discovers=not has_started_each_rank,
            starts=self.starts,
        )

    async def sample(self) -> NodeState:
        """Return the present state of our ranks. The supervisor calls this at each tick."""
        raise NotImplementedError

    async def describe(self, state: NodeState, inquiry: DetailRequest) -> NodeState:
        """Wait for the stacks and details that a routine sample omits, and add them to `state`."""
        return state

    def profiles(self, with_lines: bool = True) -> tuple[ProfileSummary, ...]:
        """Return where each of our ranks spends its time, for those that have recent samples.

        The leader compares the profiles of all ranks to find those that slow the job down.
        """
        summaries = (rank.profile.summary(rank.number, with_lines) for rank in self.roster.ranks)
        return tuple(summary for summary in summaries if any(summary.recent.counts))

    async def forward(self, arrival: Arrival) -> bool:
        """Pass a signal on to the ranks. Return whether it was a Ctrl-C that a debugger took."""
        raise NotImplementedError

    def peers_are_done(self) -> bool:
        """Return whether no more is to come from any peer. Ask once our processes have ended.

        The leader waits for this before it concludes an attempt, since a peer's rank may yet fail.
        """
        raise NotImplementedError

    async def end(self, kill_delay: float, grace: float) -> None:
        """End our own ranks, and wait for them. Each peer ends its own.

        `kill_delay` is the seconds from SIGTERM to SIGKILL, and `grace` the limit for a rank that
        is still writing.
        """

    async def after_peers_have_ended(self, evidence: Evidence) -> None:
        """End whatever had to keep running until the peers had ended their ranks.

        That is our own srun, if we have one, since the peers run under it. By default this does
        nothing.
        """

    async def retry(self, code: int) -> Request | None:
        """If this exit code means that no rank could be started, return a request to try again.

        Raise `Refusal` if trying again would not help. Return None for any other exit code.
        """

    @property
    def code(self) -> int | None:
        """Return the exit code of the first of our processes to fail, or 0 if none has failed.

        It is None while any process that we started is alive, and 0 only once no rank is alive.
        """
        if any(rank.is_alive for rank in self.roster.started):
            return None
        if code := self.roster.code:
            return code
        return None if self.roster.live else 0

    @property
    def parents_code(self) -> int | None:
        """Return the exit code of a script that has started the ranks, once it has ended.

        Such a script may choose its own exit code when a rank fails, and the job then exits with
        that.
        """
        is_a_parent = self.roster.has_ranks_below_top and not self.starts.is_any_launcher
        return self.code if is_a_parent else None

    def reap(self) -> None:
        """Record the exit of each child that has ended. The loop calls this on SIGCHLD."""
        roster = self.roster
        for pid, code in children.reap().items():
            roster.record_exit(pid, code, self.loop.now())
            # A rank's exit needs attention at once. So does any exit after the job has succeeded,
            # since we are then waiting only for the processes that it has left behind.
            # `top` is the process that was started as the rank, which may be a wrapper script.
            if any(rank.top == pid for rank in roster.known) or self.code == 0:
                self.loop.post(self.probes.catch_up)

    async def kill(self) -> None:
        """Kill all below us but the senders of notifications, and wait briefly for their exit."""
        spared = frozenset(children.notification_senders)
        if children.alive(spared):
            await self.loop.in_thread(partial(kill_all, spared, reaps=False))
        self.reap()

    async def await_killed_ranks(self, is_stopping: Callback) -> None:
        """Before a restart, wait for killed processes to exit. They may still hold GPU memory."""

        def all_have_exited() -> bool:
            return not children.job_pids()

        if self.starts is not Starts.SRUN and not all_have_exited():
            limit = timings.MEMORY_IS_RELEASED
            say(f"waiting up to {duration(limit)} for the killed processes to exit, to restart")
            await self.loop.poll(lambda: all_have_exited() or is_stopping(), limit)

    async def close(self, has_succeeded: bool) -> None:
        """Close the logs and the probes' sockets. Unless the job has succeeded, first `kill`.

        What a successful job has left behind keeps running. This may be called more than once.
        """
        if not has_succeeded:
            await self.kill()
        self.starter.close()
        self.probes.close()
