"""Ranks on this host, which we, our torchrun or the script have started."""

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
from ..process.children import STOPPING, of_the_job
from ..process.signals import EVERYBODY, OUR_GROUP, Arrival
from ..starters.starter import Starter
from .leftovers import Leftovers
from .termination import end_ranks, is_saving, until_saved
from .watcher import Watcher


class LocalWatcher(Watcher):
    def __init__(self, starter: Starter, link: Link) -> None:
        super().__init__(starter, link)
        request = self.request
        devices = request.settings.devices
        visible = request.gpus if devices and devices.picks else request.machine.gpus
        gpus = GpuSource(self.roster, visible, request.gpus)
        has_chosen = self.launch.devices or request.variable(request.machine.gpu_variable)
        is_first = not (request.plan.first_local_rank or request.plan.attempt)
        if visible and has_chosen and is_first:
            self.loop.start(gpus.warn_of_holders(starter.run_id), owner=gpus)
        self.observer = Observer(
            self.roster, gpus, request.machine.host, starter.run_id, starter.agent_endpoint
        )
        # Signals go past a launcher of our own, so it is neither asked nor waited for.
        self._parents = [] if self.starts is Starts.TORCHRUN else self.roster.started
        self._needs_peers = self._is_ending = False
        self._leftovers: Leftovers | None = None

    async def look(self) -> NodeState:
        if fault := self.request.fault:
            return self.observer.never_started(self.request.plan.first_rank, fault)
        self.roster.refresh()
        if self.code is None:
            await self.observer.sample()
            if self.launch.probed:
                await self.observer.lost_probes.check()
            if self.code is not None:  # It has ended meanwhile.
                self.roster.refresh()
        state = await self.observer.state(self.code)
        self._needs_peers = state.needs_peers
        for rank in state.ranks:
            if rank.state == DEBUGGER or rank.condition.wait.kind is Awaited.INPUT:
                self.starter.logs.reveal(rank.number)
        if self.request.plan.starts.leaves_ranks_to_another and (
            others := self.roster.other_nodes()
        ):
            await self.link.extend(*others)
        if secret := self.roster.probes.secret:
            self.link.take_secret(secret, missing=self._missing(state))
        if state.code == 0 and of_the_job():
            self._leftovers = self._leftovers or Leftovers(self.roster.probes, self.request)
            if not await self._leftovers.are_done():
                return state._replace(code=None)
        return state._replace(ignored=self._ignored_signals())

    def _ignored_signals(self) -> tuple[int, ...]:
        """By the ranks, and by a parent of theirs that would get the signal too."""
        parents = (rank.top for rank in self._parents if rank.is_alive)
        masks = [procfs.stat(pid).ignored for pid in {*parents, *(r.pid for r in self.roster.live)}]
        return tuple(int(n) for n in STOPPING if masks and all(m >> (n - 1) & 1 for m in masks))

    def _missing(self, own: NodeState) -> int:
        """How many of the job's ranks have no supervisor that has linked to us."""
        worlds = (rank.join.world for rank in own.ranks if rank.join)
        known = len(own.ranks) + sum(len(peer.node.ranks) for peer in self.link.peers)
        return max(self.launch.world, own.world, *worlds) - known

    async def describe(self, state: NodeState, inquiry: DetailRequest) -> NodeState:
        if self.request.fault:
            return state
        return state._replace(ranks=await self.observer.describe(inquiry))

    async def forward(self, arrival: Arrival) -> bool:
        if self._is_ending:  # They have had their signal, or were spared it because they save.
            return False
        number = arrival.number
        self.roster.follow_unprobed_pythons()
        pids = [] if arrival.reached == EVERYBODY else self.addressees(number)
        if arrival.reached == OUR_GROUP:
            pids = [pid for pid in pids if not _is_in_our_group(pid)]
        savers = await self._savers_among(pids, number) if arrival.waits_for_saves else []
        children.send([pid for pid in pids if pid not in savers], number)
        if self.link.hub and number in STOPPING and (self.launch.ours or self._needs_peers):
            self.link.hub.order(Signal(number, waits_for_saves=arrival.waits_for_saves))
        if savers:
            await until_saved(self.loop, savers, self.request.settings.grace)
            children.send(savers, number)
        return number == signal.SIGINT and await self.observer.is_being_debugged()

    async def _savers_among(self, pids: list[int], number: int) -> list[int]:
        """Return those that the signal would kill while they write a checkpoint."""
        would_die = [pid for pid in pids if not procfs.handles(pid, number)]
        return [pid for pid in would_die if await is_saving(self.loop, [pid, *descendants(pid)])]

    def addressees(self, number: int) -> list[int]:
        """The ranks, never their workers. A parent that passes a signal on gets it instead."""
        pids = []
        for started in self.roster.started:
            top = [started.top] if started.ended_at is None else []
            below = self.roster.found.values() or [started]
            ranks = [rank.pid for rank in below if rank.is_alive and rank.pid != started.top]
            if (
                self.starts is Starts.TORCHRUN
            ):  # torchrun would follow it with SIGKILL, however busy.
                pids += ranks or top
            elif number not in STOPPING:  # It would kill a process that has no handler for it.
                pids += [pid for pid in ranks + top if procfs.handles(pid, number)] or top or ranks
            elif top and procfs.handles(started.top, number) and _passes_on(started, number):
                pids += top
            else:
                pids += ranks + top
        return pids

    def peers_are_done(self) -> bool:
        peers = self.link.peers
        more_may_come = self.link.hub and len(peers) < self.request.plan.supervisors - 1
        if more_may_come and self.loop.now() - self.starter.began < timings.PEERS_LINK:
            return False
        return all(peer.is_done and not peer.may_return(self.loop.now()) for peer in peers)

    async def end(self, patience: float, grace: float) -> None:
        self._is_ending = True
        self.roster.follow_unprobed_pythons()
        awaited = self.roster.ranks + self._parents
        # With its ranks gone, SIGTERM would only make our torchrun print a traceback.
        if any(rank.is_alive for rank in awaited):
            await end_ranks(self.roster, self.addressees(signal.SIGTERM), awaited, patience, grace)
        await self.kill()

    async def close(self, has_succeeded: bool) -> None:
        await super().close(has_succeeded)
        self.observer.close()


def _passes_on(started: LocalRank, number: int) -> bool:
    """A parent's handler passes the signal on, unless the parent is a rank or a shell."""
    own = started.probe if started.pid == started.top else None
    if own and own.join:  # Of the ranks that start their peers, only a Trainer tells them.
        return bool(own.shape and own.shape.maker == "Trainer" and number == signal.SIGTERM)
    return bool(own) or number != signal.SIGINT  # A shell only holds SIGINT back.


def _is_in_our_group(pid: int) -> bool:
    try:
        return os.getpgid(pid) == os.getpgrp()
    except OSError:
        return True
