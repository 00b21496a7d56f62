"""This supervisor's place among the job's: alone, leading or following."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..base import wire
from ..base.addresses import clean, is_loopback
from ..base.loop import Loop
from ..observe.roster import Roster
from ..plan.plan import ALONE, SRUN, TORCHRUN
from ..plan.request import Request
from ..plan.variables import LEADER, TOKEN

if TYPE_CHECKING:  # most jobs have one supervisor, and should not pay for these imports
    from .hub import Hub
    from .invitation import Invitation
    from .negotiation import Chair
    from .uplink import Uplink


class Team:
    def __init__(self, loop: Loop, request: Request, attempt: int) -> None:
        self.loop, self.request, self.attempt = loop, request, attempt
        self.hub: Hub | None = None
        self.uplink: Uplink | None = None
        self.under_our_srun = LEADER in request.environ
        self.chair: Chair | None = None  # under our own srun, the muster runs beside the watch
        self._had_members = False
        self._opened_for: tuple[str, int] | None = None
        plan, site = request.plan, request.site
        if plan.via == SRUN:
            self.reopen()
        elif self.under_our_srun:
            from .invitation import Invitation

            invitation = wire.decode(Invitation, wire.parse(os.fsencode(request.environ[LEADER])))
            self._follow(plan.copy, lambda: [invitation])
        elif plan.copies > 1:
            master = clean(request.settings.master_addr or request.variable("MASTER_ADDR"))[0]
            if not site.owns_rendezvous and site.master_addr:
                master = site.master_addr
            self._open(site.job, plan.copy, master or "localhost", site.owns_rendezvous)

    def reopen(self) -> None:
        """To lead those that our srun starts."""
        from .hub import Hub

        self.close()
        self.hub = Hub(self.loop, self.request.site.job)

    @property
    def has_had_members(self) -> bool:
        return self._had_members or bool(self.hub and self.hub.members)

    def _open(self, job: str, copy: int, master: str, named_by_master: bool) -> None:
        from . import invitation
        from .hub import Hub

        environ = self.request.environ
        if named_by_master and is_loopback(master):  # another host may have a job of that name
            job += f" on {self.request.machine.host}"
        if copy:
            return self._follow(copy, lambda: invitation.look_up(environ, job, master))
        token = environ.get(TOKEN, "")
        self.hub = Hub(self.loop, job, token, invitation.known_ports(job) if token else ())
        invitation.publish(environ, self.hub.invitation)

    def _follow(self, copy: int, find: Callable[[], list[Invitation]]) -> None:
        from .messages import Hello
        from .uplink import Uplink

        plan = self.request.plan
        self.uplink = Uplink(
            self.loop, Hello(copy, plan.copies, os.urandom(8).hex(), plan.launch), find
        )

    def tend(self, roster: Roster) -> None:
        """Ranks that a launcher below us has started tell us of the job's other nodes."""
        if self.request.plan.via in (ALONE, TORCHRUN) and not self.under_our_srun:
            endpoint, restart, copy = _beyond_this_node(roster)
            job = f"ranks at {endpoint} {restart} {self.attempt}"
            if endpoint and (job, copy) != self._opened_for:
                self.close()
                self._opened_for = job, copy
                self._open(job, copy, clean(endpoint)[0], True)
        if self.uplink:
            self.uplink.tend()

    def close(self) -> None:
        if self.hub:
            from .invitation import withdraw

            self._had_members = self.has_had_members
            self.hub.close()
            withdraw(self.request.environ, self.hub.invitation.job)
        if self.uplink:
            self.uplink.close()
        self.hub = self.uplink = self.chair = None


def _beyond_this_node(roster: Roster) -> tuple[str, str, int]:
    """The endpoint, the launcher's restart count, and this node's first rank."""
    live = [
        member for member in roster.ranks if member.is_alive and member.process and roster.found
    ]
    if not live or not (process := live[0].process):
        return "", "", 0
    told = {name: str(value) for name, value in process.hello.variables.items()}
    if "LOCAL_WORLD_SIZE" in told and told.get("LOCAL_RANK", "").isdecimal():
        spread = told.get("WORLD_SIZE") != told["LOCAL_WORLD_SIZE"]
        endpoint = f"{told.get('MASTER_ADDR')}:{told.get('MASTER_PORT')}" if spread else ""
        first = live[0].number - int(told["LOCAL_RANK"][:9])
        return endpoint, told.get("TORCHELASTIC_RESTART_COUNT", ""), first
    if process.join and process.join.world > len(roster.found) and clean(process.join.endpoint)[1]:
        return process.join.endpoint, "", min(member.number for member in roster.found.values())
    return "", "", 0
