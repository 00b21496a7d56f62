"""An address, a port and an interface that have been seen to work."""

from __future__ import annotations

import binascii
import random
import socket
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import compress
from typing import NamedTuple

from ..base import blocking, timings
from ..base.addresses import clean, is_loopback
from ..base.errors import Refusal
from ..plan import Endpoint, Note, Request
from ..sites.site import NODE
from . import network
from .network import ReservedPort

LOOPBACKS = ("localhost", "127.0.0.1", "::1")
PORTS = range(20000, 29000)  # Any connection may take an ephemeral port, so we stay below those.
TORCHS_PORT = 29500
_claims: dict[int, socket.socket] = {}
_used: set[int] = set()  # A restart takes a fresh port, which no straggler of the last knows.


class RequestedEndpoint(NamedTuple):
    """What the user or the scheduler asked for."""

    address: str = ""
    port: int | None = None
    port_is_firm: bool = False
    as_written: str = ""


def requested(request: Request) -> RequestedEndpoint:
    settings = request.settings
    site = request.site
    address = settings.master_addr or request.variable("MASTER_ADDR")
    port = str(settings.master_port or request.variable("MASTER_PORT"))
    if site.kind == NODE:  # What the cluster says of this job beats what an image was left with.
        address = settings.master_addr or site.master_addr or address
        port = str(settings.master_port or site.master_port or port)
    host, port_in_address = clean(address)
    number = clean(f":{port.strip()}")[1] or port_in_address
    return RequestedEndpoint(host, number, bool(settings.master_port), as_written=address)


def without_negotiation(request: Request) -> Endpoint:
    """What every supervisor of a job works out alike, when they cannot confer."""
    wanted = requested(request)
    site = request.site
    address = wanted.address
    if site.nodes == 1:
        address = address or "localhost"
    elif not address or is_loopback(address):
        address = site.master_addr
    return Endpoint(address, wanted.port or PORTS[binascii.crc32(site.job.encode()) % len(PORTS)])


def _claim(port: int) -> bool:
    """Keep other safelaunch jobs off a port in the seconds before rank 0 binds it."""
    if port not in _claims and sys.platform == "linux":
        lock = socket.socket(socket.AF_UNIX)
        try:
            lock.bind(f"\0safelaunch-port-{port}")
        except OSError:
            lock.close()
            return False
        _claims[port] = lock
        _used.add(port)
    return True


def release_ports() -> None:
    while _claims:
        _claims.popitem()[1].close()


def _beacon(port: int) -> ReservedPort | None:
    try:
        return ReservedPort(port) if _claim(port) else None
    except OSError:
        return None


def open_port(wanted: RequestedEndpoint, notes: list[Note]) -> ReservedPort:
    if wanted.port and (reserved_port := _beacon(wanted.port)):
        return reserved_port
    if wanted.port and wanted.port_is_firm:
        raise Refusal(
            f"port {wanted.port} is taken by {network.holder(wanted.port)}",
            fix="choose another --master-port, or leave it out",
        )
    for _ in range(200):
        port = random.choice(PORTS)
        if port not in _used and (reserved_port := _beacon(port)):
            if wanted.port:
                notes.append(
                    Note(f"MASTER_PORT={wanted.port} is taken; using {port}", "MASTER_PORT")
                )
            return reserved_port
    raise Refusal(f"no port from {PORTS[0]} to {PORTS[-1]} can be opened", fix="give --master-port")


def _first_that_works(hosts: Sequence[str], reserved_port: ReservedPort) -> str:
    # Nearly always the first works, and a dead one after it would cost its time limit.
    for batch in (hosts[:1], hosts[1:]):
        for host in compress(batch, network.reach(batch, reserved_port.port, reserved_port.nonce)):
            return host
    return ""


def leads_here(host: str, port: int) -> bool:
    """Even by way of a translated address. Not if another process has that port."""
    if not (reserved_port := _beacon(port)):
        return False
    with closing(reserved_port):
        return network.is_this_host(host) or bool(_first_that_works([host], reserved_port))


def address_note(wanted: RequestedEndpoint, chosen: str) -> list[Note]:
    if not wanted.as_written or chosen == wanted.as_written:
        return []
    why = "is no plain host name" if wanted.address in (chosen, "") else "does not connect"
    return [Note(f"MASTER_ADDR={wanted.as_written!r} {why}; using {chosen}", "MASTER_ADDR")]


def on_this_machine(request: Request, default: str = "localhost") -> Endpoint:
    """`default` is the address that the script's own launcher would take."""
    wanted = requested(request)
    notes = list[Note]()
    with closing(open_port(wanted, notes)) as reserved_port:
        hosts = list(dict.fromkeys([wanted.address or default, *LOOPBACKS]))
        address = _first_that_works(hosts, reserved_port) or _first_that_works(
            network.own_addresses(), reserved_port
        )
        if not address:
            address = hosts[0]
            notes += [Note(f"no address of this host connects to itself; trying {address} anyway")]
        elif not wanted.as_written and address != hosts[0]:
            notes.append(Note(f"{hosts[0]} does not connect; using MASTER_ADDR={address}"))
        is_named = "GLOO_SOCKET_IFNAME" in request.ranks_environ
        interface = "" if is_named else _local_interface(reserved_port, notes)
    return Endpoint(
        address, reserved_port.port, interface, (*address_note(wanted, address), *notes)
    )


def gloo_address() -> str:
    """gloo ignores MASTER_ADDR: it listens where its own host name resolves, else on loopback."""

    def first_bindable() -> str:
        for *kind, _, address in socket.getaddrinfo(socket.gethostname(), 0):
            with suppress(OSError), socket.socket(*kind) as trial:
                trial.bind(address)
                return str(address[0])
        return ""

    return blocking.within(timings.CONNECT, first_bindable) or "127.0.0.1"


def _local_interface(reserved_port: ReservedPort, notes: list[Note]) -> str:
    usual = gloo_address()
    if _first_that_works([usual], reserved_port):
        return ""
    others = {ips[0]: name for name, ips in network.interfaces().items() if ips[0] != usual}
    if ip := _first_that_works(list(others), reserved_port):
        notes += [Note(f"gloo's address {usual} does not connect; GLOO_SOCKET_IFNAME={others[ip]}")]
        return others[ip]
    notes.append(Note(f"gloo would use {usual}, which does not connect; check the firewall"))
    return ""


def toward(master: str, request: Request) -> Endpoint:
    """The interface for gloo in a job of several nodes, where its own choice is not on the way."""
    ips = blocking.within(timings.CONNECT, lambda: network.resolve(master)) or []
    if "GLOO_SOCKET_IFNAME" in request.ranks_environ or not ips or is_loopback(master):
        return Endpoint()
    usual = gloo_address()
    interfaces = network.interfaces()
    ours = [ip for ip in map(network.source_address, ips) if ip and not is_loopback(ip)]
    if not ours and is_loopback(usual):  # We are the master, under a name that is loopback here.
        ours = network.own_addresses()
    name = next((name for ip in ours for name in interfaces if ip in interfaces[name]), "")
    if not name or usual in interfaces[name]:
        return Endpoint()
    note = Note(
        f"gloo on {request.machine.host} would use {usual}, not the route to {master}; "
        f"GLOO_SOCKET_IFNAME={name}"
    )
    return Endpoint(interface=name, notes=(note,))
