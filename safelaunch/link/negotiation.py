"""Before the ranks start, their supervisors agree on an address that every node has reached."""

from __future__ import annotations

from collections.abc import Callable

from ..base import words
from ..base.addresses import is_loopback
from ..base.console import say
from ..base.loop import Loop
from ..plan.request import Request
from ..plan.variables import HOW_TO_LINK
from ..rendezvous import endpoints, meeting, network
from ..rendezvous.endpoints import Meeting
from .hub import Hub
from .messages import Hello, Offer, Start, Tried
from .uplink import Uplink

_WAIT_FOR_A_LINK = 8  # seconds; then the ranks start without
_WAIT_FOR_ALL = 30


class Chair:
    """The leader's part."""

    def __init__(self, hub: Hub, run_id: str, copies: int) -> None:
        self.hub, self.run_id, self.copies = hub, run_id, copies
        self._news_at: float | None = None
        self._linked = 0

    def step(self) -> bool:
        """Say whether the ranks may start."""
        hub = self.hub
        if Start in hub.orders:
            return True
        present = [m for m in (hub.own, *hub.members.values()) if m.said]
        if len(present) != self._linked:
            self._linked, self._news_at = len(present), hub.loop.now()
        # With --srun-args, there may be other tasks than we planned.
        copies = next((m.said[Hello].copies for m in hub.members.values()), self.copies)
        tried = [member.said[Tried] for member in present if Tried in member.said]
        patience = _WAIT_FOR_ALL if hub.members else _WAIT_FOR_A_LINK
        late = self._news_at is not None and hub.loop.now() - self._news_at > patience
        offer = next((member.said[Offer] for member in present if Offer in member.said), None)
        if late or any(each.gave_up for each in tried):
            hub.order(Start(self.run_id))
        elif offer and Offer not in hub.orders:
            hub.order(offer._replace(hosts=offer.hosts[:1]))  # nearly always enough
        elif offer and sum(each.hosts == hub.orders[Offer].hosts for each in tried) >= copies:
            self._choose(offer, tried)
        return Start in hub.orders

    def _choose(self, offer: Offer, tried: list[Tried]) -> None:
        hosts = tried[0].hosts
        reached = {host: [each.reached[at] for each in tried] for at, host in enumerate(hosts)}
        best = max(hosts, key=lambda host: sum(map(bool, reached[host])))
        if not all(reached[best]) and hosts != offer.hosts:
            return self.hub.order(offer)
        if cut := [each.host for each, ip in zip(tried, reached[best]) if not ip]:
            say(f"{words.some(cut)} cannot reach {best}, nor another address of rank 0's node")
        elif best != hosts[0] and (cut := [e.host for e in tried if not e.reached[0]]):
            say(f"{words.some(cut)} cannot reach {hosts[0]}; using MASTER_ADDR={best}")
        ip = next((ip for ip in reached[best] if ip and not is_loopback(ip)), "")
        self.hub.order(Start(self.run_id, best, offer.port, ip))


def attend(
    loop: Loop,
    request: Request,
    link: Hub | Uplink,
    chair: Chair | None,
    stop: Callable[[], object],
) -> tuple[Meeting, str]:
    """A member's part; the leader has one too if it starts ranks. Gives the run's id as well."""
    notes: list[str] = []
    wish, beacon, answered = meeting.wish(request), None, None
    if request.plan.copy == 0:
        beacon = endpoints.open_port(wish, notes)
        link.say(Offer(_candidates(request, wish.address), beacon.port, beacon.nonce))
    began = loop.now()

    def is_over() -> bool:
        nonlocal answered
        while not (chair and chair.step()) and (offer := link.orders.get(Offer)) != answered:
            assert offer
            answered = offer
            reached = network.reach(offer.hosts, offer.port, offer.nonce)
            link.say(Tried(offer.hosts, tuple(reached), request.machine.host))
        alone = isinstance(link, Uplink) and not link.is_linked
        return (
            Start in link.orders
            or bool(stop())
            or (alone and loop.now() - began > _WAIT_FOR_A_LINK)
        )

    loop.until(is_over, 4 * _WAIT_FOR_ALL)
    start = link.orders.get(Start) or Start("")
    environ = {**request.environ, **request.settings.env}
    route = Meeting()
    if beacon:
        beacon.close()
    found = Meeting(start.host, start.port)
    if not start.host:
        link.say(Tried((), (), request.machine.host, gave_up=True))
        found = meeting.unagreed(request)
        if request.plan.copy == 0 or not start.run_id:
            notes = [
                f"the supervisors have not all linked, so MASTER_ADDR is untested; {HOW_TO_LINK}"
            ]
    elif beacon and start.host == wish.address:
        notes += endpoints.address_note(wish, start.host)
    if request.site.nodes > 1 and found.address:
        route = endpoints.toward(start.ip or found.address, environ)
    return found._replace(interface=route.interface, notes=(*notes, *route.notes)), start.run_id


def _candidates(request: Request, wished: str) -> tuple[str, ...]:
    site = request.site
    names = (site.hosts[site.node] if site.hosts else "", request.machine.host)
    near = endpoints.LOOPBACKS if site.nodes == 1 else ()
    return tuple(filter(None, dict.fromkeys((wished, *near, *names, *network.own_addresses()))))
