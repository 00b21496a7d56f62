"""Which rendezvous each kind of plan needs, where no other supervisor has a say in it."""

from __future__ import annotations

import zlib

from ..base.addresses import clean, is_loopback
from ..plan.commands import rdzv_endpoint
from ..plan.plan import ALONE, TORCHRUN
from ..plan.request import Request
from ..sites.site import NODE
from . import endpoints, network
from .endpoints import Meeting, Wish

_TORCHRUN_PORT = 29500


def wish(request: Request) -> Wish:
    settings, site = request.settings, request.site
    address = settings.master_addr or request.variable("MASTER_ADDR")
    port = str(settings.master_port or request.variable("MASTER_PORT"))
    if site.kind == NODE:  # what the cluster says of this job beats what an image was left with
        address = settings.master_addr or site.master_addr or address
        port = str(settings.master_port or site.master_port or port)
    return endpoints.wish_of(address, port, bool(settings.master_port))


def arrange(request: Request) -> Meeting:
    plan, site = request.plan, request.site
    environ = {**request.environ, **request.settings.env}
    if site.owns_rendezvous:
        return endpoints.toward(environ["MASTER_ADDR"], environ) if site.nodes > 1 else Meeting()
    if plan.via == ALONE:
        return _for_one_process(request, environ)
    if plan.via == TORCHRUN and (endpoint := rdzv_endpoint(request.environ, request.line)):
        return endpoints.toward(clean(endpoint)[0], environ) if plan.launch.nodes > 1 else Meeting()
    if plan.via == TORCHRUN and plan.launch.nodes > 1:
        return _for_torchrun_nodes(request, environ)
    return endpoints.on_this_machine(wish(request), environ)


def _for_one_process(request: Request, environ: dict[str, str]) -> Meeting:
    """It may start ranks, or be one of several started by hand. Change only what cannot work."""
    wanted = wish(request)
    if request.command.is_launcher:
        return Meeting()
    if environ.get("NODE_RANK", "0") != "0" or _is_another_host(wanted):
        route = endpoints.toward(wanted.address, environ) if wanted.address else Meeting()
        return route._replace(address=wanted.address, port=wanted.port or 0)
    found = endpoints.on_this_machine(wanted, environ, default="127.0.0.1")
    needed = wanted.as_written or found.address != "127.0.0.1"
    return found._replace(
        address=found.address if needed else "", port=(wanted.port and found.port) or 0
    )


def _is_another_host(wanted: Wish) -> bool:
    if not wanted.address or is_loopback(wanted.address):
        return False
    obstacle = network.obstacle(wanted.address, wanted.port or _TORCHRUN_PORT)
    if obstacle and not obstacle.is_refusal:
        return False
    return all(
        network.source_address(ip) != ip != "127.0.1.1" for ip in network.resolve(wanted.address)
    )


def _for_torchrun_nodes(request: Request, environ: dict[str, str]) -> Meeting:
    """Every node has been told the address, so none can change it alone."""
    wanted = wish(request)
    port = wanted.port or _TORCHRUN_PORT
    if not wanted.address:
        return Meeting()
    notes = endpoints.address_note(wanted, wanted.address)
    if request.settings.node_rank == 0 or (request.site.kind == NODE and not request.plan.node):
        endpoints.open_port(wanted._replace(port=port, port_is_firm=True), notes).close()
    elif (why := network.obstacle(wanted.address, port)) and not why.is_refusal:
        notes.append(f"{request.machine.host} cannot reach {wanted.address}:{port} yet: {why.text}")
    route = endpoints.toward(wanted.address, environ)
    return Meeting(wanted.address, port, route.interface, (*notes, *route.notes))


def unagreed(request: Request) -> Meeting:
    """What every copy of a job works out alike, when they cannot confer."""
    wanted, site = wish(request), request.site
    address = wanted.address
    if site.nodes == 1:
        address = address or "localhost"
    elif not address or is_loopback(address):
        address = site.master_addr
    ports = endpoints.PORTS
    return Meeting(address, wanted.port or ports[zlib.crc32(site.job.encode()) % len(ports)])
