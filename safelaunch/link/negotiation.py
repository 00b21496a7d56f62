"""Before the ranks start, their supervisors agree on an address that every node can reach.

A MASTER_ADDR that some node cannot reach would hang the job in its rendezvous, so it is tested:

1. Rank 0's supervisor opens a port, and sends the leader an `Offer` of its host's addresses.
2. The leader (the supervisor that decides for the job) passes the first address on to all. Each
   supervisor that starts ranks connects to it, and replies with `Tried`.
3. If any of them has failed, the leader repeats that with all the addresses.
4. The leader sends `Start`, with the address that most have reached.

If the supervisors do not all link in time, each uses an untested address that all can work out
alike. run/job.py calls `open_and_negotiate` before each attempt.

An uplink is a peer's connection to the leader.
"""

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


def _first_link_timeout(request: Request) -> float:
    """Return the seconds for which a supervisor waits until it is linked to any other.

    A launcher that uses ssh or qrsh can start the supervisors many seconds apart. The wait is
    longer if there is no untested address to fall back on.
    """
    fallback_address = endpoints.without_negotiation(request).address
    return timings.FIRST_PEER_LINKS if fallback_address else timings.FIRST_PEER_NAMES_MASTER


class Negotiator:
    """The leader's part of the negotiation."""

    def __init__(self, hub: Hub, run_id: str, request: Request) -> None:
        self.hub = hub
        self.run_id = run_id
        self.request = request

    async def run(self) -> None:
        """Wait until an address is agreed or the negotiation fails, and send `Start` either way.

        This is a task of its own. The hub owns it, and cancels it on closing.
        """
        self.hub.start = await self._agree() or Start(self.run_id)
        self.hub.broadcast(self.hub.start)

    async def _agree(self) -> Start | None:
        """Wait for the offer, and for all to try it. Return None if any is missing or gives up."""
        hub = self.hub
        has_offer = await self._wait_while_peers_arrive(lambda: hub.full_offer)
        offer = hub.full_offer
        if not has_offer or not offer:
            return None
        for hosts in (offer.hosts[:1], offer.hosts):  # The first address is nearly always enough.
            hub.offer = offer._replace(hosts=hosts)
            hub.broadcast(hub.offer)
            if not await self._wait_while_peers_arrive(partial(self._all_have_tried, hosts)):
                return None
            results = [tried for tried in hub.tried.values() if tried.hosts == hosts]
            best, ips = _most_reachable(hosts, results)
            if all(ips):
                break
        _warn_of_unreachable(results, preferred=hosts[0], best=best, ips=ips)
        outside_ip = next((ip for ip in ips if ip and not is_loopback(ip)), "")
        return Start(self.run_id, best, offer.port, outside_ip)

    def _all_have_tried(self, hosts: tuple[str, ...]) -> bool:
        """Return whether every supervisor that starts ranks has sent its result for these hosts."""
        # --srun-args can change the number of supervisors, so a peer's count overrides our plan.
        counts = (peer.hello.supervisors for peer in self.hub.peers.values())
        expected = next(counts, self.request.plan.supervisors)
        results = [tried for tried in self.hub.tried.values() if tried.hosts == hosts]
        return len(results) >= expected

    async def _wait_while_peers_arrive(self, condition: Callback) -> bool:
        """Wait for a condition, with a timeout that starts anew whenever another peer connects.

        Return whether the condition holds and no supervisor has given up.
        """
        hub = self.hub
        peers_seen = -1  # This differs from any real count, so that we wait at least once.

        def any_gave_up() -> bool:
            return any(tried.gave_up for tried in hub.tried.values())

        def has_changed() -> object:
            return condition() or any_gave_up() or peers_seen != len(hub.peers)

        while not condition() and peers_seen != len(hub.peers):
            peers_seen = len(hub.peers)
            # Until srun has started the first supervisor, a wait without limit holds nobody up.
            first_timeout = _first_link_timeout(self.request) if hub.full_offer else inf
            timeout = timings.NEXT_PEER_LINKS if peers_seen else first_timeout
            await hub.loop.wait_for(has_changed, timeout)
        return bool(condition()) and not any_gave_up()


def _most_reachable(hosts: tuple[str, ...], results: list[Tried]) -> tuple[str, list[str]]:
    """Return the host that most supervisors have reached, and the IP address that each reached.

    The earlier host wins a tie. The address is "" for a supervisor that did not reach the host.
    """
    ips = {}
    for index, host in enumerate(hosts):
        ips[host] = [tried.reached[index] for tried in results]
    best = max(hosts, key=lambda host: sum(1 for ip in ips[host] if ip))
    return best, ips[best]


def _warn_of_unreachable(results: list[Tried], preferred: str, best: str, ips: list[str]) -> None:
    """Name the nodes that cannot reach the chosen address, or else those that forced the choice."""
    cut_off = [tried.host for tried, ip in zip(results, ips) if not ip]
    if cut_off:
        say(f"{some(cut_off)} cannot reach {best}, nor another address of rank 0's node")
    elif best != preferred:
        cut_off = [tried.host for tried in results if not tried.reached[0]]
        if cut_off:
            say(f"{some(cut_off)} cannot reach {preferred}; using MASTER_ADDR={best}")


async def _take_part(
    loop: Loop, request: Request, link: Hub | Uplink, is_stopping: Callback
) -> tuple[Endpoint, str]:
    """Negotiate as a supervisor that starts ranks, waiting until `_try_offers` has an outcome.

    Return the endpoint and the leader's id for the run, which is "" if no `Start` has come.
    """
    notes: list[Note] = []
    wanted = endpoints.requested(request)
    reserved_port = None
    if request.plan.supervisor == 0:
        reserved_port = await loop.in_thread(lambda: open_port(wanted, notes))
        hosts = _candidate_addresses(request, wanted.address)
        link.send_to_leader(Offer(hosts, reserved_port.port, reserved_port.nonce))
    start = await _try_offers(loop, link, request, is_stopping) or Start(run_id="")
    if reserved_port:
        await loop.in_thread(reserved_port.close)

    endpoint = Endpoint(start.host, start.port)
    if not start.host:
        link.send_to_leader(Tried(hosts=(), reached=(), host=request.machine.host, gave_up=True))
        endpoint = endpoints.without_negotiation(request)
        if request.plan.supervisor == 0 or not start.run_id:
            notes = [_note_on_failed_negotiation(request, endpoint)]
    elif reserved_port and start.host == wanted.address:
        notes += address_note(wanted, start.host)

    route = Endpoint()
    if request.site.nodes > 1 and endpoint.address:
        master = start.ip or endpoint.address
        route = await loop.in_thread(lambda: endpoints.gloo_interface_toward(master, request))
    return endpoint._replace(interface=route.interface, notes=(*notes, *route.notes)), start.run_id


def _note_on_failed_negotiation(request: Request, fallback: Endpoint) -> Note:
    """Return the note that tells the user that MASTER_ADDR is untested, or not set at all."""
    if fallback.address:
        return Note(
            "some nodes of the job could not be reached, so the ranks start although "
            f"MASTER_ADDR is untested. To fix that, {HOW_TO_LINK}"
        )
    return Note(
        f"{request.site.name} does not name rank 0's host, so MASTER_ADDR is not set; "
        "give it as --master-addr, or use a home folder that all nodes share"
    )


async def _try_offers(
    loop: Loop, link: Hub | Uplink, request: Request, is_stopping: Callback
) -> Start | None:
    """Try each offer that the leader sends, and report the result, until it sends `Start`.

    Return None if a timeout or a stop signal comes first.
    """
    started_at = loop.now()
    first_link_timeout = _first_link_timeout(request)
    last_tried: Offer | None = None

    def is_over() -> bool:
        is_unlinked = isinstance(link, Uplink) and not link.is_linked
        timeout = first_link_timeout if is_unlinked else timings.NEGOTIATION
        return bool(link.start or is_stopping()) or loop.now() - started_at > timeout

    def is_over_or_has_new_offer() -> bool:
        return is_over() or link.offer != last_tried

    while await loop.wait_for(is_over_or_has_new_offer) and not is_over():
        offer = link.offer
        assert offer
        last_tried = offer
        reached = await loop.in_thread(partial(network.reach, offer.hosts, offer.port, offer.nonce))
        link.send_to_leader(Tried(offer.hosts, tuple(reached), request.machine.host))
    return link.start


def _candidate_addresses(request: Request, wanted: str) -> tuple[str, ...]:
    """Return this host's names and addresses in order of preference, beginning with `wanted`."""
    site = request.site
    loopbacks = LOOPBACKS if site.nodes == 1 else ()
    schedulers_name = site.hosts[site.node] if site.hosts else ""
    names = (wanted, *loopbacks, schedulers_name, request.machine.host, *network.own_addresses())
    return tuple(name for name in dict.fromkeys(names) if name)


async def open_and_negotiate(
    link: Link, run: Run, is_stopping: Callback
) -> tuple[Run, Endpoint | None]:
    """Open the link and, if the endpoint is ours to choose, wait until the negotiation is over.

    Return the run, with the leader's id for it if that is known, and the endpoint. The endpoint is
    None if this supervisor has not negotiated one. This runs in the main task.
    """
    request = link.request
    plan = request.plan
    if plan.starts is Starts.SRUN:
        # The peers do not exist until our srun starts them, so the negotiator runs on behind us.
        hub = link.lead(request.site.job)
        link.loop.start(Negotiator(hub, run.id, request).run(), owner=hub)
        return run._replace(invitation=wire.encode(hub.invitation).decode().strip()), None
    await link.open()
    our_end = link.hub or link.uplink
    is_chosen_below_us = (
        plan.starts.leaves_ranks_to_another and not request.runs_launcher_on_each_node
    )
    if not our_end or is_chosen_below_us or request.site.owns_rendezvous:
        return run, None
    if link.hub:
        link.loop.start(Negotiator(link.hub, run.id, request).run(), owner=link.hub)
    endpoint, agreed_id = await _take_part(link.loop, request, our_end, is_stopping)
    return run._replace(agreed_id=agreed_id), endpoint
