"""This supervisor's link to the job's others: none, a hub, or an uplink to the leader's hub."""

from __future__ import annotations

import os

from ..base import timings
from ..base.addresses import clean, is_loopback
from ..base.launch import StartedBy
from ..base.loop import Loop
from ..model import Secret
from ..plan import LEADER_VARIABLE, TOKEN, Request
from .hub import Hub, Peer
from .invitation import Invitation, known_ports, look_up, publish, read, withdraw
from .messages import Hello
from .uplink import Finder, OnSignal, Uplink


class Link:
    def __init__(self, loop: Loop, request: Request, on_signal: OnSignal = lambda *_: None) -> None:
        self.loop, self.request, self._on_signal = loop, request, on_signal
        self.hub: Hub | None = None
        self.uplink: Uplink | None = None
        self._opened_for: tuple[str, int] | None = None
        self.opened_at = loop.now()
        self._secret = ""

    @property
    def peers(self) -> list[Peer]:
        return list(self.hub.peers.values()) if self.hub else []

    def lead(self, job: str, token: str = "") -> Hub:
        self.hub = Hub(self.loop, job, token, known_ports(job) if token else ())
        return self.hub

    async def open(self) -> None:
        """To the supervisors that were started together with this one, if there are any."""
        request = self.request
        site = self.request.site
        if request.plan.started_by is StartedBy.OUR_SRUN:
            invitation = read(os.fsencode(request.environ[LEADER_VARIABLE]))
            self._follow(request.plan.supervisor, lambda: [invitation])
        elif request.plan.supervisors > 1:
            master = clean(request.settings.master_addr or request.variable("MASTER_ADDR"))[0]
            if not site.owns_rendezvous and site.master_addr:
                master = site.master_addr
            place = request.plan.supervisor
            master = master or "localhost"
            await self._meet(site.job, place, master, named_by_master=site.owns_rendezvous)

    def regroup(self) -> None:
        """Our own leader is gone. Its token still serves, and the first copy takes its place."""
        site = self.request.site
        place = self.request.plan.supervisor
        invitation = read(os.fsencode(self.request.environ[LEADER_VARIABLE]))
        invitation = invitation._replace(hosts=site.hosts[:1], ports=known_ports(invitation.job))
        if place:
            self._follow(place, lambda: [invitation])
        else:
            self.lead(invitation.job, invitation.token)

    async def extend(self, endpoint: str, restarts: str, first_rank: int) -> None:
        """To those of the other nodes, of which a launcher below us has told its ranks."""
        job = f"ranks at {endpoint} {restarts} {self.request.plan.attempt}"
        if (
            self.request.plan.started_by is not StartedBy.OUR_SRUN
            and (job, first_rank) != self._opened_for
        ):
            await self.close()
            self._opened_for = job, first_rank
            await self._meet(job, first_rank, clean(endpoint)[0], named_by_master=True)

    def take_secret(self, secret: Secret, missing: int) -> None:
        """Nodes that share no files have all been able to read this from torch's store.

        Whoever else could read it there could also join the ranks, so we trust nobody new. Still,
        a leader accepts it only if some peers have not come by the private way.
        """
        invitation = Invitation((secret.host,), known_ports(secret.text), secret.text)
        if self.uplink:
            self.uplink.fallback = [invitation]
        is_late = missing > 0 and self.loop.now() - self.opened_at > timings.PEERS_LINK
        if self.hub and is_late and secret.text != self._secret:
            self._secret = secret.text
            self.hub.admit(invitation)

    async def _meet(self, job: str, place: int, master: str, named_by_master: bool) -> None:
        environ, self.opened_at, self._secret = self.request.environ, self.loop.now(), ""
        if named_by_master and is_loopback(master):  # Another host may have a job of that name.
            job += f" on {self.request.machine.host}"
        if place:
            return self._follow(place, lambda: look_up(environ, job, master))
        invitation = self.lead(job, environ.get(TOKEN, "")).invitation
        await self.loop.within(timings.INVITATION_WRITTEN, lambda: publish(environ, invitation))

    def hello(self, place: int) -> Hello:
        request = self.request
        return Hello(
            supervisor=place,
            supervisors=request.plan.supervisors,
            instance=os.urandom(8).hex(),
            launch=request.plan.launch,
            host=request.machine.host,
            slurm_name=request.environ.get("SLURMD_NODENAME", ""),
        )

    def _follow(self, place: int, find: Finder) -> None:
        self.uplink = Uplink(self.loop, self.hello(place), find, self._on_signal)

    async def close(self) -> None:
        hub, uplink, self.hub, self.uplink = self.hub, self.uplink, None, None
        if uplink:
            uplink.close()
        if hub:
            hub.close()
            environ = self.request.environ
            job = hub.invitation.job
            await self.loop.within(timings.FILE_ANSWERS, lambda: withdraw(environ, job))
