"""Combines this supervisor's own ranks with those of its peers, and acts on them as one job.

A peer is a supervisor that has linked to this one, its leader. Supervisors that another launcher
has started may be independent runs, so they count as "one job" only once the ranks of one need
those of another (judge/roles.py). Evidence is the state of all the job's ranks at one moment.

run/supervisor.py keeps the view up to date, and run/leader.py and run/explainer.py read it. The
coroutines run in the supervisor's main task.

A rank's profile is the record of how it spends its time, from which the job's pace is worked out.
An uplink is a peer's connection to the leader. The watcher samples, signals and ends the processes
that this supervisor has started.
"""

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
    """The whole job, as far as this supervisor can see it."""

    def __init__(self, watcher: Watcher) -> None:
        self.loop = watcher.loop
        self.watcher = watcher
        self.link = watcher.link
        self.role = Role.LEADER
        self.own = NodeState()  # our own ranks, at the latest sample
        plan = watcher.request.plan
        is_our_launch = (
            plan.launch.ours or plan.starts is Starts.SRUN or plan.started_by is StartedBy.OUR_SRUN
        )
        self.is_one_job = is_our_launch or plan.supervisors == 1  # Once true, it stays true.

    @property
    def peers(self) -> list[Peer]:
        """Return the peers that are part of our job: none, while they may be independent runs."""
        return self.link.peers if self.is_one_job else []

    @property
    def states(self) -> list[NodeState]:
        """Return the latest state from each supervisor of the job, ours first."""
        return [self.own, *(peer.node for peer in self.peers)]

    @property
    def slurm_names(self) -> dict[str, str]:
        """Return Slurm's name for each host that has ranks, keyed by the host's own name."""
        hellos = [peer.hello for peer in self.peers]
        if self.own.ranks:
            hellos.append(self.link.hello(0))
        return {hello.host: hello.slurm_name or hello.host for hello in hellos}

    def ignored_signals(self) -> set[int]:
        """Return the stop signals that every live rank of the job ignores.

        Such a signal does not stop the job when it arrives.
        """
        live = [state for state in self.states if state.ranks and state.code is None]
        if not live:
            return set()
        return set.intersection(*(set(state.ignored) for state in live))

    def hosts_named(self, slurm_names: Collection[str]) -> list[str]:
        """Return the own names of the hosts that have ranks and go by these names in Slurm.

        This shows whether the nodes that Slurm has marked as down include any of the job's.
        """
        return [host for host, name in self.slurm_names.items() if name in slurm_names]

    def responsive_peers(self) -> list[Peer]:
        """Return the peers that have sent something recently enough not to count as lost."""
        now = self.loop.now()
        return [peer for peer in self.peers if peer.silence(now) < timings.PEER_LOST]

    def update_role(self, seconds_watched: float) -> Role:
        """Update `is_one_job` and `role` from the latest states and the link. Return the role.

        The role says whether this supervisor decides in this tick, obeys a leader, or does neither.
        """
        if self.own.needs_peers or any(peer.node.needs_peers for peer in self.link.peers):
            self.is_one_job = True
        link_state = LinkState.NO_LEADER
        if uplink := self.link.uplink:
            link_state = uplink.state
            if uplink.watch.is_one_job:
                self.is_one_job = True
        role = roles.role_of(link_state, self.is_one_job, seconds_watched)
        if role is not self.role:
            debug_log.log("this supervisor's role is now: %s", role.name.lower())
        self.role = role
        return role

    def evidence(self, with_independent_peers: bool = False) -> Evidence:
        """Return the evidence from the latest samples, without asking any rank or peer."""
        peers = self.link.peers if with_independent_peers else self.peers
        return self._combine(self.own, [(peer, peer.node) for peer in peers])

    def _combine(self, own: NodeState, peer_states: list[tuple[Peer, NodeState]]) -> Evidence:
        """Merge the states into evidence, marking a silent peer's ranks as stale or lost."""
        now = self.loop.now()
        states = [own]
        for peer, state in peer_states:
            states.append(roles.adjusted_for_silence(state, peer.silence(now), peer.is_degraded))
        launch = self.watcher.launch
        if not self.is_one_job:  # An independent run is judged as if it were a single process.
            launch = Launch(probed=launch.probed)
        return roles.combine(now, states, launch, self.role)

    async def describe(
        self, inquiry: DetailRequest = _ONLY_STACKS, is_patient: bool = False
    ) -> Evidence:
        """Return a copy of the evidence, with the details that a routine sample omits.

        This waits for our own ranks, and then for the peers' replies. The peers get one tick, or
        longer if `is_patient` is set or more than stacks is asked for. For a peer that has not
        replied by then, its latest routine state is used.
        """
        hub = self.link.hub
        asked = hub.request_descriptions(self.responsive_peers(), inquiry) if hub else []
        own = await self.watcher.describe(self.own, inquiry)
        if hub:
            may_take_long = is_patient or inquiry != _ONLY_STACKS
            seconds = timings.PEERS_DESCRIBE if may_take_long else timings.TICK
            await self.loop.wait_for(lambda: hub.have_described(asked), seconds)
        peer_states = [(peer, peer.description or peer.node) for peer in self.peers]
        return self.with_profiles(self._combine(own, peer_states))

    def with_profiles(self, evidence: Evidence) -> Evidence:
        """Return the evidence with each rank's profile, which says where it spends its time."""
        of_peers = (profile for peer in self.peers for profile in peer.profiles)
        return evidence._replace(profiles=(*self.watcher.profiles(), *of_peers))

    async def end(self, order: End, grace: float, is_stopping: Callback) -> None:
        """Order the peers to end their ranks, end our own, and wait for the peers to confirm.

        Before a restart, this also waits for killed ranks to exit, unless a stop signal comes.
        """
        hub = self.link.hub
        peers = self.responsive_peers()
        evidence = self.evidence()
        if hub:  # A peer that still counts as independent obeys once its ranks begin a rendezvous.
            hub.broadcast(order)
        await self.watcher.end(order.kill_delay, grace)

        def all_have_ended() -> bool:
            return all(peer.has_ended for peer in peers)

        if order.again:
            await self.watcher.await_killed_ranks(is_stopping)
        seconds = order.kill_delay + grace + timings.PEERS_END
        have_ended = await self.loop.wait_for(all_have_ended, seconds)
        if not have_ended and order.again:
            limit = timings.MEMORY_IS_RELEASED
            await self.loop.wait_for(lambda: all_have_ended() or is_stopping(), limit)
        await self.watcher.after_peers_have_ended(evidence)
