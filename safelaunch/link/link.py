"""This supervisor's connection to the job's other supervisors, whichever end of it we are.

The leader (the supervisor that decides for the job) has a `Hub`, and a peer (any other) has an
`Uplink` to that hub. A supervisor that is alone has neither. Where the supervisors find each other
by the job's name, the one with number 0 leads.

run/ creates a `Link` for each attempt, and closes it. Its coroutines run in their caller's task,
and wait only for the invitation file to be written or deleted, with a time limit.
"""

from __future__ import annotations

import os

from ..base import timings
from ..base.addresses import clean, is_loopback
from ..base.launch import StartedBy
from ..base.loop import Loop
from ..model import LinkState, Secret
from ..plan import LEADER_VARIABLE, TOKEN, Request
from .hub import Hub, Peer
from .invitation import Invitation, known_ports, look_up, parse, publish, withdraw
from .messages import Hello
from .uplink import InvitationFinder, OnSignal, Uplink


class Link:
    """Opens and closes this supervisor's hub or uplink. At most one of the two is set."""

    def __init__(self, loop: Loop, request: Request, on_signal: OnSignal = lambda *_: None) -> None:
        """`on_signal` is called for each signal that the leader passes on to us."""
        self.loop = loop
        self.request = request
        self.hub: Hub | None = None
        self.uplink: Uplink | None = None
        self.opened_at = loop.now()
        self._on_signal = on_signal
        # The job's name and our first rank, as `open_to_other_nodes` last used them.
        self._opened_for: tuple[str, int] | None = None
        self._accepted_secret = ""  # from torch's store, if the hub is listening for one

    @property
    def peers(self) -> list[Peer]:
        """Return every supervisor that has connected to us, even if it has since disconnected."""
        return list(self.hub.peers.values()) if self.hub else []

    def lead(self, job: str, token: str = "") -> Hub:
        """Open a hub. Peers that were given a token look for it at the job's known ports."""
        self.hub = Hub(self.loop, job, token, known_ports(job) if token else ())
        return self.hub

    async def open(self) -> None:
        """Link to the supervisors that were started together with this one, if there are any.

        This does not wait for them to connect.
        """
        request = self.request
        site = request.site
        number = request.plan.supervisor
        if request.plan.started_by is StartedBy.OUR_SRUN:
            invitation = self._invitation_from_environment()
            self._follow(number, lambda: [invitation])
        elif request.plan.supervisors > 1:
            master, _ = clean(request.settings.master_addr or request.variable("MASTER_ADDR"))
            if not site.owns_rendezvous and site.master_addr:
                master = site.master_addr
            await self._lead_or_follow(
                site.job, number, master or "localhost", named_by_master=site.owns_rendezvous
            )

    def open_without_leader(self) -> None:
        """Link the supervisors under our srun to each other, after their leader has been killed.

        Supervisor 0 leads instead, on the job's first host, and the old token is used again.
        """
        number = self.request.plan.supervisor
        old = self._invitation_from_environment()
        invitation = old._replace(hosts=self.request.site.hosts[:1], ports=known_ports(old.job))
        if number:
            self._follow(number, lambda: [invitation])
        else:
            self.lead(invitation.job, invitation.token)

    async def open_to_other_nodes(self, endpoint: str, restarts: str, first_rank: int) -> None:
        """Link to the supervisors of other nodes, of which we know only through our ranks.

        A launcher below us has told its ranks to meet at `endpoint`, and has restarted them
        `restarts` times. `first_rank`, this node's lowest rank, serves as our supervisor number.
        This is called at every sample, and opens a new link only if one of those has changed.
        """
        plan = self.request.plan
        job = f"ranks at {endpoint} {restarts} {plan.attempt}"
        if plan.started_by is StartedBy.OUR_SRUN or (job, first_rank) == self._opened_for:
            return
        await self.close()
        self._opened_for = job, first_rank
        master, _ = clean(endpoint)
        await self._lead_or_follow(job, first_rank, master, named_by_master=True)

    async def stop_looking_for_other_nodes(self) -> None:
        """Give up an uplink from `open_to_other_nodes` that has never connected.

        If rank 0 is slow to start, it seems to be on another node. Once it turns up here, we must
        lead again, or the job's report would be left to a leader that does not exist.
        """
        if self._opened_for and self.uplink and self.uplink.state is LinkState.DIALLING:
            await self.close()
            self._opened_for = None

    def use_secret(self, secret: Secret, missing_ranks: int) -> None:
        """Also link by a secret from torch's store, which nodes can read without sharing files.

        Anyone else who could read it there could also join the ranks, so this trusts nobody new.
        Even so, a leader accepts it only if some peers have not connected in time by the private
        invitation. `missing_ranks` is the number of ranks that those peers supervise.
        """
        invitation = Invitation((secret.host,), known_ports(secret.text), secret.text)
        if self.uplink:
            self.uplink.fallback_invitations = [invitation]
        peers_are_late = missing_ranks > 0 and self.loop.now() - self.opened_at > timings.PEERS_LINK
        if self.hub and peers_are_late and secret.text != self._accepted_secret:
            self._accepted_secret = secret.text
            self.hub.listen_for(invitation)

    def hello(self, number: int) -> Hello:
        """Return the message that introduces us as the supervisor of that number."""
        request = self.request
        return Hello(
            supervisor=number,
            supervisors=request.plan.supervisors,
            instance=os.urandom(8).hex(),
            launch=request.plan.launch,
            host=request.machine.host,
            slurm_name=request.environ.get("SLURMD_NODENAME", ""),
        )

    async def close(self) -> None:
        """Close the hub or the uplink. For a hub, wait briefly for its file to be deleted."""
        hub, uplink = self.hub, self.uplink
        self.hub = None
        self.uplink = None
        if uplink:
            uplink.close()
        if hub:
            hub.close()
            environ = self.request.environ
            job = hub.invitation.job
            await self.loop.within(timings.FILE_ANSWERS, lambda: withdraw(environ, job))

    def _invitation_from_environment(self) -> Invitation:
        """Return the invitation that the leader has handed down through its srun."""
        return parse(os.fsencode(self.request.environ[LEADER_VARIABLE]))

    async def _lead_or_follow(
        self, job: str, number: int, master: str, named_by_master: bool
    ) -> None:
        """As supervisor 0, open a hub and wait for its file to be written. Otherwise connect to it.

        `master` is rank 0's host, and `named_by_master` says that `job` is made from its address.
        """
        environ = self.request.environ
        self.opened_at = self.loop.now()
        self._accepted_secret = ""
        if named_by_master and is_loopback(master):
            # A job on another host may have the same loopback address, and so the same name.
            job += f" on {self.request.machine.host}"
        if number:
            self._follow(number, lambda: look_up(environ, job, master))
            return
        invitation = self.lead(job, environ.get(TOKEN, "")).invitation
        await self.loop.within(timings.INVITATION_WRITTEN, lambda: publish(environ, invitation))

    def _follow(self, number: int, find_invitations: InvitationFinder) -> None:
        """Open an uplink, which connects to the leader in the background."""
        self.uplink = Uplink(self.loop, self.hello(number), find_invitations, self._on_signal)
