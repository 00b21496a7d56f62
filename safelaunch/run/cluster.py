"""This supervisor's own ranks and those of all who have linked to it, as one job."""

from __future__ import annotations

from collections.abc import Collection

from ..base import debug_log, timings
from ..base.launch import StartedBy, Starts
from ..base.types import Callback
from ..judge import roles
from ..link.hub import Peer
from ..link.messages import End
from ..model import DetailRequest, Evidence, Launch, LinkState, NodeState, Role
from ..watchers.watcher import Watcher

_ONLY_STACKS = DetailRequest()


class ClusterView:
    def __init__(self, watcher: Watcher) -> None:
        self.loop, self.watcher, self.link = watcher.loop, watcher, watcher.link
        self.role = Role.LEADER
        self.own = NodeState()
        plan = watcher.request.plan
        is_ours = plan.launch.ours or plan.starts is Starts.SRUN
        is_ours |= plan.started_by is StartedBy.OUR_SRUN
        self.is_one_job = is_ours or plan.supervisors == 1

    @property
    def peers(self) -> list[Peer]:
        """Those whose fate we share."""
        return self.link.peers if self.is_one_job else []

    @property
    def states(self) -> list[NodeState]:
        return [self.own, *(peer.node for peer in self.peers)]

    @property
    def slurm_names(self) -> dict[str, str]:
        """Slurm's name for each host that has ranks, by the host's own."""
        hellos = [peer.hello for peer in self.peers] + (
            [self.link.hello(0)] if self.own.ranks else []
        )
        return {hello.host: hello.slurm_name or hello.host for hello in hellos}

    def ignored_signals(self) -> set[int]:
        """Those that every live rank ignores."""
        live = [state for state in self.states if state.ranks and state.code is None]
        return set.intersection(*(set(state.ignored) for state in live)) if live else set()

    def hosts_named(self, by_slurm: Collection[str]) -> list[str]:
        return [host for host, name in self.slurm_names.items() if name in by_slurm]

    def heard(self) -> list[Peer]:
        now = self.loop.now()
        return [peer for peer in self.peers if peer.silence(now) < timings.PEER_LOST]

    def update_role(self, seconds_watched: float) -> Role:
        states = (self.own, *(peer.node for peer in self.link.peers))
        self.is_one_job |= any(state.needs_peers for state in states)
        state = LinkState.NO_LEADER
        if uplink := self.link.uplink:
            self.is_one_job |= uplink.watch.is_one_job
            state = uplink.state
        role = roles.role_of(state, self.is_one_job, seconds_watched)
        if role is not self.role:
            debug_log.log("this supervisor's role is now: %s", role.name.lower())
        self.role = role
        return self.role

    def evidence(self, of_every_copy: bool = False) -> Evidence:
        peers = self.link.peers if of_every_copy else self.peers
        return self._combine(self.own, [(peer, peer.node) for peer in peers])

    def _combine(self, own: NodeState, states: list[tuple[Peer, NodeState]]) -> Evidence:
        now = self.loop.now()
        launch = self.watcher.launch
        theirs = [roles.as_heard(state, p.silence(now), p.is_degraded) for p, state in states]
        launch = launch if self.is_one_job else Launch(probed=launch.probed)
        return roles.combine(now, [own, *theirs], launch, self.role)

    async def describe(
        self, inquiry: DetailRequest = _ONLY_STACKS, is_patient: bool = False
    ) -> Evidence:
        """Return a copy of the evidence, with the details that are not taken every second."""
        hub = self.link.hub
        asked = hub.describe(self.heard(), inquiry) if hub else []
        own = await self.watcher.describe(self.own, inquiry)
        if hub:
            seconds = timings.PEERS_DESCRIBE if is_patient or any(inquiry) else timings.TICK
            await self.loop.wait_for(lambda: hub.have_described(asked), seconds)
        states = [(peer, peer.description or peer.node) for peer in self.peers]
        return self.with_profiles(self._combine(own, states))

    def with_profiles(self, evidence: Evidence) -> Evidence:
        theirs = (each for peer in self.peers for each in peer.profiles)
        return evidence._replace(profiles=(*self.watcher.profiles(), *theirs))

    async def end(self, order: End, grace: float, is_stopping: Callback) -> None:
        hub, heard, evidence = self.link.hub, self.heard(), self.evidence()
        if hub:  # Peers that share no fate with us obey this once they begin a rendezvous.
            hub.order(order)
        await self.watcher.end(order.patience, grace)
        seconds = order.patience + grace + timings.PEERS_END

        def all_have_ended() -> bool:
            return all(peer.has_ended for peer in heard)

        if order.again:
            await self.watcher.await_killed_ranks(is_stopping)
        if not await self.loop.wait_for(all_have_ended, seconds) and order.again:
            limit = timings.MEMORY_IS_RELEASED
            await self.loop.wait_for(lambda: all_have_ended() or is_stopping(), limit)
        await self.watcher.after_peers_have_ended(evidence)
