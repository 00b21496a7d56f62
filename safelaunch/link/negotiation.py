"""Before the ranks start, their supervisors agree on an address that every node has reached."""

from __future__ import annotations

from functools import partial
from math import inf

from ..base import timings, wire
from ..base.addresses import is_loopback
from ..base.console import say
from ..base.launch import Starts
from ..base.loop import Loop
from ..base.types import Callback
from ..base.words import some
from ..plan import HOW_TO_LINK, Endpoint, Note, Request, Run
from ..rendezvous import endpoints, network
from ..rendezvous.endpoints import LOOPBACKS, address_note, open_port
from .hub import Hub
from .link import Link
from .messages import Offer, Start, Tried
from .uplink import Uplink


def _first_peers_time(request: Request) -> float:
    """A launcher that goes by ssh or qrsh can start its copies many seconds apart."""
    has_an_address = endpoints.without_negotiation(request).address
    return timings.FIRST_PEER_LINKS if has_an_address else timings.FIRST_PEER_NAMES_MASTER


class Negotiator:
    def __init__(self, hub: Hub, run_id: str, request: Request) -> None:
        self.hub, self.run_id, self.request = hub, run_id, request

    async def run(self) -> None:
        self.hub.start = await self._agree() or Start(self.run_id)
        self.hub.order(self.hub.start)

    async def _agree(self) -> Start | None:
        hub = self.hub
        if not await self._wait_for(lambda: hub.offered) or not (offer := hub.offered):
            return None
        for hosts in (offer.hosts[:1], offer.hosts):  # The first is nearly always enough.
            hub.offer = offer._replace(hosts=hosts)
            hub.order(hub.offer)
            if not await self._wait_for(partial(self._all_have_tried, hosts)):
                return None
            tried = [each for each in hub.tried.values() if each.hosts == hosts]
            reached = {host: [each.reached[at] for each in tried] for at, host in enumerate(hosts)}
            best = max(hosts, key=lambda host: sum(map(bool, reached[host])))
            if all(reached[best]):
                break
        if cut := [each.host for each, ip in zip(tried, reached[best]) if not ip]:
            say(f"{some(cut)} cannot reach {best}, nor another address of rank 0's node")
        elif best != hosts[0] and (cut := [each.host for each in tried if not each.reached[0]]):
            say(f"{some(cut)} cannot reach {hosts[0]}; using MASTER_ADDR={best}")
        ip = next((ip for ip in reached[best] if ip and not is_loopback(ip)), "")
        return Start(self.run_id, best, offer.port, ip)

    def _all_have_tried(self, hosts: tuple[str, ...]) -> bool:
        # With --srun-args, there may be other tasks than we planned.
        told = (peer.hello.supervisors for peer in self.hub.peers.values())
        wanted = next(told, self.request.plan.supervisors)
        return sum(each.hosts == hosts for each in self.hub.tried.values()) >= wanted

    async def _wait_for(self, condition: Callback) -> bool:
        """For as long as peers keep coming, and none gives up."""
        hub = self.hub
        present = -1

        def gave_up() -> bool:
            return any(each.gave_up for each in hub.tried.values())

        def has_news() -> object:
            return condition() or gave_up() or present != len(hub.peers)

        while not condition() and present != len(hub.peers):
            present = len(hub.peers)
            # Until srun has started the first of them, there is nobody to keep waiting.
            alone = _first_peers_time(self.request) if hub.offered else inf
            await hub.loop.wait_for(has_news, timings.NEXT_PEER_LINKS if present else alone)
        return bool(condition()) and not gave_up()


async def _attend(
    loop: Loop, request: Request, link: Hub | Uplink, stop: Callback
) -> tuple[Endpoint, str]:
    """The part of each supervisor that starts ranks. It gives the run's id as well."""
    notes: list[Note] = []
    wanted = endpoints.requested(request)
    reserved_port = None
    if request.plan.supervisor == 0:
        reserved_port = await loop.in_thread(lambda: open_port(wanted, notes))
        link.say(
            Offer(_candidates(request, wanted.address), reserved_port.port, reserved_port.nonce)
        )
    start = await _try_offers(loop, link, request, stop) or Start("")
    if reserved_port:
        await loop.in_thread(reserved_port.close)
    found = Endpoint(start.host, start.port)
    route = Endpoint()
    if not start.host:
        link.say(Tried((), (), request.machine.host, gave_up=True))
        found = endpoints.without_negotiation(request)
        if request.plan.supervisor == 0 or not start.run_id:
            untested = "the supervisors have not all linked, so MASTER_ADDR is untested"
            notes = [Note(f"{untested}; {HOW_TO_LINK}")]
        if not found.address and notes:
            unset = f"{request.site.name} does not name rank 0's host, so MASTER_ADDR is not set"
            notes = [Note(f"{unset}; give it as --master-addr, or a home folder that all share")]
    elif reserved_port and start.host == wanted.address:
        notes += address_note(wanted, start.host)
    if request.site.nodes > 1 and found.address:
        route = await loop.in_thread(lambda: endpoints.toward(start.ip or found.address, request))
    return found._replace(interface=route.interface, notes=(*notes, *route.notes)), start.run_id


async def _try_offers(
    loop: Loop, link: Hub | Uplink, request: Request, stop: Callback
) -> Start | None:
    began, tried, alone = loop.now(), None, _first_peers_time(request)

    def is_over() -> bool:
        is_alone = isinstance(link, Uplink) and not link.is_linked
        patience = alone if is_alone else timings.NEGOTIATION
        return bool(link.start or stop()) or loop.now() - began > patience

    while await loop.wait_for(lambda: is_over() or link.offer != tried) and not is_over():  # noqa: B023
        tried = link.offer
        assert tried
        reached = await loop.in_thread(partial(network.reach, *tried))
        link.say(Tried(tried.hosts, tuple(reached), request.machine.host))
    return link.start


def _candidates(request: Request, wanted: str) -> tuple[str, ...]:
    site = request.site
    names = (site.hosts[site.node] if site.hosts else "", request.machine.host)
    near = LOOPBACKS if site.nodes == 1 else ()
    return tuple(filter(None, dict.fromkeys((wanted, *near, *names, *network.own_addresses()))))


async def meet(link: Link, run: Run, stop: Callback) -> tuple[Run, Endpoint | None]:
    """Open the link. Gives the run as its leader calls it, and the endpoint if we settle that."""
    request = link.request
    plan = request.plan
    if plan.starts is Starts.SRUN:
        hub = link.lead(request.site.job)
        link.loop.start(Negotiator(hub, run.id, request).run(), owner=hub)
        return run._replace(invitation=wire.encode(hub.invitation).decode().strip()), None
    await link.open()
    end = link.hub or link.uplink
    is_told = plan.starts.leaves_ranks_to_another and not request.runs_launcher_on_each_node
    if not end or is_told or request.site.owns_rendezvous:
        return run, None
    if link.hub:
        link.loop.start(Negotiator(link.hub, run.id, request).run(), owner=link.hub)
    endpoint, agreed = await _attend(link.loop, request, end, stop)
    return run._replace(agreed_id=agreed), endpoint
