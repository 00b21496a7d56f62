"""The watcher for ranks on this host, whether we, our torchrun or the script have started them.

A rank's `top` is the process that was started as that rank, which may be a wrapper script, and its
`pid` is the process that trains. The probe is the code inside a rank that answers the supervisor.
A peer is another supervisor that has linked to this one. `Watcher` documents the shared methods.

The roster lists which of this supervisor's processes are ranks. The starter spawns the processes of
an attempt.
"""

from __future__ import annotations

import os
import signal

from ..base import procfs, timings
from ..base.launch import Starts
from ..base.procfs import descendants
from ..link.link import Link
from ..link.messages import Signal
from ..model import DEBUGGER, Awaited, DetailRequest, NodeState
from ..observe.gpu_source import GpuSource
from ..observe.observer import Observer
from ..observe.roster import LocalRank
from ..process import children
from ..process.children import STOPPING, job_pids
from ..process.signals import EVERYBODY, OUR_GROUP, Arrival
from ..starters.starter import Starter
from .leftovers import Leftovers
from .termination import end_ranks, is_saving, until_saved
from .watcher import Watcher


class LocalWatcher(Watcher):
    """Samples, signals and ends the ranks that run below this supervisor."""

    def __init__(self, starter: Starter, link: Link) -> None:
        super().__init__(starter, link)
        request = self.request
        devices = request.settings.devices
        visible_gpus = request.gpus if devices and devices.picks else request.machine.gpus
        gpu_source = GpuSource(self.roster, visible_gpus, request.gpus)
        has_chosen_gpus = self.launch.devices or request.variable(request.machine.gpu_variable)
        is_first_on_node = not request.plan.first_local_rank
        if visible_gpus and has_chosen_gpus and is_first_on_node and not request.plan.attempt:
            self.loop.start(gpu_source.warn_of_holders(starter.run_id), owner=gpu_source)
        self.observer = Observer(
            self.roster, gpu_source, request.machine.host, starter.run_id, starter.agent_endpoint
        )
        # The processes that we have started, which may be the ranks' parents. Our own torchrun is
        # left out: signals bypass it, so we neither check which it ignores nor wait for it to exit.
        self._parents = [] if self.starts is Starts.TORCHRUN else self.roster.started
        self._needs_peers = False  # Our ranks are in a group with other supervisors' ranks.
        self._is_ending = False
        self._leftovers: Leftovers | None = None  # set if a successful script leaves processes

    async def sample(self) -> NodeState:
        """Sample the ranks and return their state, waiting for their probes and for /proc.

        This also opens the link once the ranks show that the job has other nodes. After a success,
        it withholds the exit code while processes that the script has left are being waited for.
        """
        if fault := self.request.fault:
            return self.observer.never_started(self.request.plan.first_rank, fault)
        self.roster.refresh()
        if self.code is None:
            await self.observer.sample()
            if self.launch.probed:
                await self.observer.lost_probes.check()
            if self.code is not None:  # The last process has exited while we waited.
                self.roster.refresh()
        state = await self.observer.state(self.code)
        self._needs_peers = state.needs_peers
        self._show_output_of_ranks_at_a_prompt(state)
        other_nodes = self.roster.other_nodes() if self.starts.leaves_ranks_to_another else None
        if other_nodes:
            endpoint, restarts, first_rank = other_nodes
            await self.link.open_to_other_nodes(endpoint, restarts, first_rank)
        elif self.roster.has_found_a_whole_group():
            await self.link.stop_looking_for_other_nodes()
        if secret := self.probes.secret:
            self.link.use_secret(secret, missing_ranks=self._count_missing_ranks(state))
        if state.code == 0 and job_pids():
            self._leftovers = self._leftovers or Leftovers(self.probes, self.request)
            if not await self._leftovers.are_done():
                return state._replace(code=None)
        return state._replace(ignored=self._ignored_signals())

    def _show_output_of_ranks_at_a_prompt(self, state: NodeState) -> None:
        """Stop hiding the output of any rank that is in a debugger or is waiting for input."""
        for rank in state.ranks:
            if rank.state == DEBUGGER or rank.condition.wait.kind is Awaited.INPUT:
                self.starter.logs.reveal(rank.number)

    def _ignored_signals(self) -> tuple[int, ...]:
        """Return the stop signals that every live rank, and every live parent, ignores."""
        pids = {parent.top for parent in self._parents if parent.is_alive}
        pids.update(rank.pid for rank in self.roster.live)
        masks = [procfs.stat(pid).ignored for pid in pids]
        if not masks:
            return ()
        return tuple(
            int(number) for number in STOPPING if all(_is_in_mask(number, mask) for mask in masks)
        )

    def _count_missing_ranks(self, own: NodeState) -> int:
        """Return how many of the job's ranks belong to supervisors that have not linked to us."""
        joined_worlds = (rank.join.world for rank in own.ranks if rank.join)
        known = len(own.ranks) + sum(len(peer.node.ranks) for peer in self.link.peers)
        return max(self.launch.world, own.world, *joined_worlds) - known

    async def describe(self, state: NodeState, inquiry: DetailRequest) -> NodeState:
        if self.request.fault:  # No rank was started.
            return state
        return state._replace(ranks=await self.observer.describe(inquiry))

    async def forward(self, arrival: Arrival) -> bool:
        """Send a signal to the processes that have not had it, and a stop signal to the peers too.

        If the signal is our own, for the time limit, this waits up to --grace for the ranks that
        are writing a checkpoint. Return whether it was a Ctrl-C that a debugger has taken.
        """
        if self._is_ending:
            # `end` has sent the ranks their signal, or has withheld it because they are saving.
            return False
        number = arrival.number
        self.roster.follow_unprobed_pythons()
        pids = [] if arrival.reached == EVERYBODY else self.addressees(number)
        if arrival.reached == OUR_GROUP:
            pids = [pid for pid in pids if not _is_in_our_group(pid)]
        savers = await self._savers_among(pids, number) if arrival.waits_for_saves else []
        children.send([pid for pid in pids if pid not in savers], number)
        if self.link.hub and number in STOPPING and (self.launch.ours or self._needs_peers):
            self.link.hub.broadcast(Signal(number, waits_for_saves=arrival.waits_for_saves))
        if savers:
            await until_saved(self.loop, savers, self.request.settings.grace)
            children.send(savers, number)
        return number == signal.SIGINT and await self.observer.is_being_debugged()

    async def _savers_among(self, pids: list[int], number: int) -> list[int]:
        """Return the processes that this signal would kill while they are writing a checkpoint."""
        would_die = [pid for pid in pids if not procfs.handles(pid, number)]
        return [pid for pid in would_die if await is_saving(self.loop, [pid, *descendants(pid)])]

    def addressees(self, number: int) -> list[int]:
        """Return the pids that are to get a signal: ranks and their parents, but never workers.

        If a parent passes the signal on to its ranks, only the parent gets it.
        """
        pids = []
        for started in self.roster.started:
            top = [started.top] if started.ended_at is None else []
            below = self.roster.found.values() or [started]
            ranks = [rank.pid for rank in below if rank.is_alive and rank.pid != started.top]
            if self.starts is Starts.TORCHRUN:
                # torchrun would follow the signal with SIGKILL, however busy the ranks are.
                pids += ranks or top
            elif number not in STOPPING:
                # SIGUSR1 or SIGUSR2 kills a process with no handler, so prefer those with one.
                with_handler = [pid for pid in ranks + top if procfs.handles(pid, number)]
                pids += with_handler or top or ranks
            elif top and procfs.handles(started.top, number) and _passes_on(started, number):
                pids += top
            else:
                pids += ranks + top
        return pids

    def peers_are_done(self) -> bool:
        peers = self.link.peers
        more_may_connect = self.link.hub and len(peers) < self.request.plan.supervisors - 1
        if more_may_connect and self.loop.now() - self.starter.started_at < timings.PEERS_LINK:
            return False
        return all(peer.is_done and not peer.may_reconnect(self.loop.now()) for peer in peers)

    async def end(self, kill_delay: float, grace: float) -> None:
        """Send the ranks SIGTERM, wait for them as `end_ranks` does, and kill all that is left."""
        self._is_ending = True
        self.roster.follow_unprobed_pythons()
        awaited = self.roster.ranks + self._parents
        # If the ranks have all exited, SIGTERM would only make our torchrun print a traceback.
        if any(rank.is_alive for rank in awaited):
            await end_ranks(
                self.roster, self.addressees(signal.SIGTERM), awaited, kill_delay, grace
            )
        await self.kill()

    async def close(self, has_succeeded: bool) -> None:
        await super().close(has_succeeded)
        self.observer.close()


def _is_in_mask(number: int, mask: int) -> bool:
    """Return whether a signal is in a mask from /proc, whose lowest bit stands for signal 1."""
    return bool(mask & (1 << (number - 1)))


def _passes_on(started: LocalRank, number: int) -> bool:
    """Return whether a process that we have started, and that handles a signal, passes it on.

    We assume that it does, with two exceptions: a parent that is itself a rank, and a shell.
    """
    probe = started.probe if started.pid == started.top else None
    if probe and probe.join:
        # Of the ranks that start the other ranks, only a Trainer passes on a signal: SIGTERM.
        return bool(probe.shape and probe.shape.maker == "Trainer" and number == signal.SIGTERM)
    # A process without a probe is taken for a shell, whose SIGINT handler only holds it back.
    return bool(probe) or number != signal.SIGINT


def _is_in_our_group(pid: int) -> bool:
    """Return whether a process is in our process group. One that has gone counts as being in it."""
    try:
        return os.getpgid(pid) == os.getpgrp()
    except OSError:
        return True
