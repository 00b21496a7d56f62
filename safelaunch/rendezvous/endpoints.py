"""An address, a port and an interface that have been seen to work."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..base.addresses import clean, is_loopback
from ..base.errors import Refusal
from ..base.timeouts import within
from . import network

LOOPBACKS = ("localhost", "127.0.0.1", "::1")
PORTS = range(20000, 29000)  # below the ephemeral ports, which any connection may take from us
_claims: dict[int, socket.socket] = {}


class Wish(NamedTuple):
    """What the user or the scheduler asked for."""

    address: str = ""
    port: int | None = None
    port_is_firm: bool = False
    as_written: str = ""


class Meeting(NamedTuple):
    address: str = ""
    port: int = 0
    interface: str = ""  # for GLOO_SOCKET_IFNAME
    notes: tuple[str, ...] = ()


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
    return True


def _beacon(port: int) -> network.Beacon | None:
    try:
        return network.Beacon(port) if _claim(port) else None
    except OSError:
        return None


def open_port(wish: Wish, notes: list[str]) -> network.Beacon:
    if wish.port and (beacon := _beacon(wish.port)):
        return beacon
    if wish.port and wish.port_is_firm:
        raise Refusal(
            f"port {wish.port} is taken by {network.holder(wish.port)}",
            fix="choose another --master-port, or leave it out",
        )
    for _ in range(200):
        port = PORTS[int.from_bytes(os.urandom(4), "big") % len(PORTS)]
        if port not in _claims and (beacon := _beacon(port)):
            notes += [f"MASTER_PORT={wish.port} is taken; using {port}"] if wish.port else []
            return beacon
    raise Refusal(f"no port from {PORTS[0]} to {PORTS[-1]} can be opened", fix="give --master-port")


def _first_that_works(hosts: Sequence[str], beacon: network.Beacon) -> str:
    # Nearly always the first works, and a dead one after it would cost its time limit.
    for batch in (hosts[:1], hosts[1:]):
        for host, ip in zip(batch, network.reach(batch, beacon.port, beacon.nonce)):
            if ip:
                return host
    return ""


def address_note(wish: Wish, chosen: str) -> list[str]:
    if not wish.as_written or chosen == wish.as_written:
        return []
    why = "is no plain host name" if wish.address in (chosen, "") else "does not connect"
    return [f"MASTER_ADDR={wish.as_written!r} {why}; using {chosen}"]


def on_this_machine(wish: Wish, environ: Mapping[str, str], default: str = "") -> Meeting:
    """`default` is the address that the script's own launcher would take."""
    notes: list[str] = []
    beacon = open_port(wish, notes)
    try:
        first = wish.address or default
        hosts = list(dict.fromkeys([first, *LOOPBACKS] if first else LOOPBACKS))
        address = _first_that_works(hosts, beacon)
        address = address or _first_that_works(network.own_addresses(), beacon)
        if not address:
            address = hosts[0]
            notes.append(f"no address of this host connects to itself; trying {address} anyway")
        elif not wish.as_written and address != hosts[0]:
            notes.append(f"{hosts[0]} does not connect; using MASTER_ADDR={address}")
        interface = "" if "GLOO_SOCKET_IFNAME" in environ else _local_interface(beacon, notes)
    finally:
        beacon.close()
    return Meeting(address, beacon.port, interface, (*address_note(wish, address), *notes))


def gloo_address() -> str:
    """gloo ignores MASTER_ADDR: it listens where its own host name resolves, else on loopback."""

    def first_bindable() -> str:
        for *kind, _, address in socket.getaddrinfo(os.fsencode(os.uname().nodename), 0):
            try:
                with socket.socket(*kind) as trial:
                    trial.bind(address)
                return str(address[0])
            except OSError:
                continue
        return ""

    return within(network.PATIENCE, first_bindable) or "127.0.0.1"


def _local_interface(beacon: network.Beacon, notes: list[str]) -> str:
    usual = gloo_address()
    if _first_that_works([usual], beacon):
        return ""
    others = {ips[0]: name for name, ips in network.interfaces().items() if ips[0] != usual}
    if ip := _first_that_works(list(others), beacon):
        notes.append(f"gloo's address {usual} does not connect; GLOO_SOCKET_IFNAME={others[ip]}")
        return others[ip]
    notes.append(f"gloo would use {usual}, which does not connect; check the firewall")
    return ""


def toward(master: str, environ: Mapping[str, str]) -> Meeting:
    """The interface for gloo in a job of several nodes, where its own choice is not on the way."""
    ips = within(network.PATIENCE, lambda: network.resolve(master)) or []
    if "GLOO_SOCKET_IFNAME" in environ or not ips or is_loopback(master):
        return Meeting()
    usual, interfaces = gloo_address(), network.interfaces()
    ours = [ip for ip in map(network.source_address, ips) if ip and not is_loopback(ip)]
    if not ours and is_loopback(usual):  # we are the master, under a name that is loopback here
        ours = network.own_addresses()
    name = next((name for ip in ours for name in interfaces if ip in interfaces[name]), "")
    if not name or usual in interfaces[name]:
        return Meeting()
    host = os.uname().nodename
    note = f"gloo on {host} would use {usual}, not the route to {master}; GLOO_SOCKET_IFNAME={name}"
    return Meeting(interface=name, notes=(note,))


def wish_of(address: str, port: str, port_is_firm: bool) -> Wish:
    host, port_in_address = clean(address)
    return Wish(host, clean(f":{port.strip()}")[1] or port_in_address, port_is_firm, address)
