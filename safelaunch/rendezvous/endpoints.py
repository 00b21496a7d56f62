"""Chooses the endpoint of the ranks' rendezvous: MASTER_ADDR, MASTER_PORT and gloo's interface.

An address that does not connect makes torch hang for minutes, with no message. So wherever it can,
this module listens on the port first, and tests an address by connecting to it.

`starters/`, `link/negotiation.py` and `doctor` call these functions. Most of them block on DNS or
on a connection, so the event loop must call them in a thread. A supervisor is one safelaunch
process that watches ranks, and a job may have several.
"""

from __future__ import annotations

import binascii
import random
import socket
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from ..base import blocking, timings
from ..base.addresses import clean, is_loopback
from ..base.errors import Refusal
from ..plan import Endpoint, Note, Request
from ..sites.site import NODE
from . import network
from .network import ReservedPort

LOOPBACKS = ("localhost", "127.0.0.1", "::1")
# These are below the ephemeral ports, any of which an outgoing connection might take.
PORTS = range(20000, 29000)
TORCHS_PORT = 29500  # torch's default
_PORT_TRIES = 200

_port_locks: dict[int, socket.socket] = {}  # by port; see `_lock_port`
# The ports that we have ever locked. A restart takes a new one, so that a process left over from
# the last attempt cannot join the new ranks.
_used_ports: set[int] = set()


class RequestedEndpoint(NamedTuple):
    """The address and port that the user or the scheduler asked for, before any test."""

    address: str = ""  # only the host; empty if none was given
    port: int | None = None  # None if none was given
    port_is_firm: bool = False  # It came from --master-port, so we may not use another instead.
    as_written: str = ""  # the address with any scheme, port or spaces that it was given with


def requested(request: Request) -> RequestedEndpoint:
    """Return the endpoint that the options, the variables or the platform ask for."""
    settings = request.settings
    site = request.site
    address = settings.master_addr or request.variable("MASTER_ADDR")
    port_text = str(settings.master_port or request.variable("MASTER_PORT"))
    if site.kind == NODE:
        # The platform's values are for this job, while MASTER_* may be left over in the image.
        address = settings.master_addr or site.master_addr or address
        port_text = str(settings.master_port or site.master_port or port_text)
    host, port_in_address = clean(address)
    _, port = clean(f":{port_text.strip()}")
    return RequestedEndpoint(
        host, port or port_in_address, port_is_firm=bool(settings.master_port), as_written=address
    )


def without_negotiation(request: Request) -> Endpoint:
    """Return an untested endpoint that all supervisors compute alike, without communicating.

    This is the fallback for a job with several supervisors that have not agreed on an endpoint.
    """
    wanted = requested(request)
    site = request.site
    address = wanted.address
    if site.nodes == 1:
        address = address or "localhost"
    elif not address or is_loopback(address):
        address = site.master_addr
    port_from_job_id = PORTS[binascii.crc32(site.job.encode()) % len(PORTS)]
    return Endpoint(address, wanted.port or port_from_job_id)


def _lock_port(port: int) -> bool:
    """Lock a port against other safelaunch jobs. Return False if another holds the lock.

    The port is free from the end of our test until rank 0 binds it, some seconds later. The lock is
    an abstract Unix socket, which only Linux has; elsewhere this always succeeds.
    """
    if port not in _port_locks and sys.platform == "linux":
        lock = socket.socket(socket.AF_UNIX)
        try:
            lock.bind(f"\0safelaunch-port-{port}")
        except OSError:
            lock.close()
            return False
        _port_locks[port] = lock
        _used_ports.add(port)
    return True


def release_ports() -> None:
    """Release the locks that keep other safelaunch jobs off our ports."""
    while _port_locks:
        _, lock = _port_locks.popitem()
        lock.close()


def _try_to_reserve(port: int) -> ReservedPort | None:
    """Lock a port and listen on it. Return None if it is taken."""
    try:
        return ReservedPort(port) if _lock_port(port) else None
    except OSError:
        return None


def open_port(wanted: RequestedEndpoint, notes: list[Note]) -> ReservedPort:
    """Reserve the wanted port, or else a random free one. The caller must close the result.

    If the wanted port is taken, add a note to `notes`, or refuse if it came from --master-port.
    """
    if wanted.port:
        if reserved_port := _try_to_reserve(wanted.port):
            return reserved_port
        if wanted.port_is_firm:
            raise Refusal(
                f"port {wanted.port} is taken by {network.describe_port_user(wanted.port)}",
                fix="choose another --master-port, or leave it out",
            )
    for _ in range(_PORT_TRIES):
        port = random.choice(PORTS)
        reserved_port = None if port in _used_ports else _try_to_reserve(port)
        if reserved_port:
            if wanted.port:
                notes.append(
                    Note(f"MASTER_PORT={wanted.port} is taken; using {port}", "MASTER_PORT")
                )
            return reserved_port
    raise Refusal(f"no port from {PORTS[0]} to {PORTS[-1]} can be opened", fix="give --master-port")


def _first_that_works(hosts: Sequence[str], reserved_port: ReservedPort) -> str:
    """Return the first of the hosts at which we can reach our own port, or an empty string."""
    # The first host nearly always works, so it is tried alone. Trying all of them together would
    # cost a whole timeout if any other one does not answer.
    for batch in (hosts[:1], hosts[1:]):
        reached = network.reach(batch, reserved_port.port, reserved_port.nonce)
        for host, ip in zip(batch, reached):
            if ip:
                return host
    return ""


def leads_here(host: str, port: int) -> bool:
    """Return whether `host` is this machine, directly or through address translation.

    The answer is False if another process has the port.
    """
    reserved_port = _try_to_reserve(port)
    if not reserved_port:
        return False
    with closing(reserved_port):
        return network.is_this_host(host) or bool(_first_that_works([host], reserved_port))


def address_note(wanted: RequestedEndpoint, chosen: str) -> list[Note]:
    """Return a note if the chosen address differs from one that the user gave."""
    if not wanted.as_written or chosen == wanted.as_written:
        return []
    why = "is not a plain host name" if wanted.address in (chosen, "") else "does not connect"
    return [Note(f"MASTER_ADDR={wanted.as_written!r} {why}; using {chosen}", "MASTER_ADDR")]


def on_this_machine(request: Request, default: str = "localhost") -> Endpoint:
    """Return a tested endpoint for a job whose ranks all run on this machine.

    `default` is tried first if the user gave no address. For a script that starts its own ranks, it
    should be the address that the script's launcher would use.
    """
    wanted = requested(request)
    preferred = wanted.address or default
    notes = list[Note]()
    with closing(open_port(wanted, notes)) as reserved_port:
        address = _first_that_works(list(dict.fromkeys([preferred, *LOOPBACKS])), reserved_port)
        if not address:
            address = _first_that_works(network.own_addresses(), reserved_port)
        if not address:
            address = preferred
            problem = "this host cannot connect to itself at any of its addresses"
            notes.append(Note(f"{problem}; trying {address} anyway"))
        elif not wanted.as_written and address != preferred:
            notes.append(Note(f"{preferred} does not connect; using MASTER_ADDR={address}"))
        user_chose_interface = "GLOO_SOCKET_IFNAME" in request.ranks_environ
        interface = "" if user_chose_interface else _local_gloo_interface(reserved_port, notes)
    return Endpoint(
        address, reserved_port.port, interface, (*address_note(wanted, address), *notes)
    )


def gloo_address() -> str:
    """Return the address on which gloo would listen by default.

    gloo ignores MASTER_ADDR. It uses an address of the host's own name, or else loopback.
    """

    def first_bindable() -> str:
        for family, kind, protocol, _, address in socket.getaddrinfo(socket.gethostname(), 0):
            with suppress(OSError), socket.socket(family, kind, protocol) as trial:
                trial.bind(address)
                return str(address[0])
        return ""

    return blocking.within(timings.CONNECT, first_bindable) or "127.0.0.1"


def _local_gloo_interface(reserved_port: ReservedPort, notes: list[Note]) -> str:
    """Return an interface for gloo in a job on one machine, if its default does not connect.

    The result is empty if the default works, or if no other interface does.
    """
    default_ip = gloo_address()
    if _first_that_works([default_ip], reserved_port):
        return ""
    name_by_ip = {
        ips[0]: name for name, ips in network.interfaces().items() if ips[0] != default_ip
    }
    if ip := _first_that_works(list(name_by_ip), reserved_port):
        name = name_by_ip[ip]
        notes.append(
            Note(f"gloo's address {default_ip} does not connect; using GLOO_SOCKET_IFNAME={name}")
        )
        return name
    notes.append(Note(f"gloo would use {default_ip}, which does not connect; check the firewall"))
    return ""


def gloo_interface_toward(master: str, request: Request) -> Endpoint:
    """Return an endpoint that sets only gloo's interface, for a job of several nodes.

    The interface is the one through which this node reaches `master`. The endpoint is empty if gloo
    would use that one anyway, if the user has chosen one, or if the route is unknown.
    """
    master_ips = blocking.within(timings.CONNECT, lambda: network.resolve(master)) or []
    if "GLOO_SOCKET_IFNAME" in request.ranks_environ or not master_ips or is_loopback(master):
        return Endpoint()
    default_ip = gloo_address()
    interfaces = network.interfaces()
    our_ips = [ip for ip in map(network.source_address, master_ips) if ip and not is_loopback(ip)]
    if not our_ips and is_loopback(default_ip):
        # We are the master, and its name resolves to loopback on this host.
        our_ips = network.own_addresses()
    name = next((name for ip in our_ips for name in interfaces if ip in interfaces[name]), "")
    if not name or default_ip in interfaces[name]:
        return Endpoint()
    note = Note(
        f"gloo on {request.machine.host} would use {default_ip}, which is not on the route to "
        f"{master}; using GLOO_SOCKET_IFNAME={name}"
    )
    return Endpoint(interface=name, notes=(note,))
