"""Socket helpers: listening, connecting, and finding this host's addresses and interfaces.

Only connecting to an address shows whether it works, so `ReservedPort` and `reach` do that before
torch does. The functions that resolve a name or connect may block.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from threading import Thread

from ..base import procfs, timings
from ..base.addresses import is_loopback
from ..base.blocking import each_within, within
from ..base.iterables import first
from ..base.launch import Obstacle

_BACKLOG = 4096
_MOST_OWN_ADDRESSES = 16
_VIRTUAL_INTERFACES = ("docker", "br-", "virbr", "veth")  # prefixes; for containers and VMs
_DISCARD_PORT = 9


def listen(port: int = 0) -> socket.socket:
    """Listen on every interface, by IPv4 and IPv6, as torch's store does. Port 0 picks one."""
    if socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True
        )
    return socket.create_server(("", port), backlog=_BACKLOG)


def resolve(host: str) -> list[str]:
    """Return a host's addresses, IPv6 first as torch tries them. Empty if it does not resolve."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return []
    ips = dict.fromkeys(str(address[0]) for *_, address in found)
    return sorted(ips, key=lambda ip: ":" not in ip)


def connect(host: str, port: int) -> socket.socket:
    """Connect to the first of a host's addresses that accepts. Else raise the last error."""
    error: OSError = socket.gaierror("the name does not resolve")
    for ip in resolve(host):
        try:
            return socket.create_connection((ip, port), timings.CONNECT)
        except OSError as failure:
            error = failure
    raise error


def obstacle(host: str, port: int) -> Obstacle | None:
    """Try to connect. Return why that failed, or None if it worked."""

    def attempt() -> list[Obstacle]:
        """Return the obstacle, if any, in a list, because `within` uses None for a timeout."""
        try:
            connect(host, port).close()
        except OSError as error:
            text = (error.strerror or str(error)).lower()
            return [Obstacle(text, is_refusal=isinstance(error, ConnectionRefusedError))]
        return []

    found = within(timings.DIAL, attempt)
    return Obstacle("timed out") if found is None else first(found)


class ReservedPort:
    """Listens on the rendezvous port before the ranks start, so that addresses can be tested.

    It sends a random nonce to whoever connects. That proves that an address leads to this process,
    and not to another that listens on the same port of another host.
    """

    def __init__(self, port: int = 0) -> None:
        self.listener = listen(port)
        self.port: int = self.listener.getsockname()[1]
        self.nonce = os.urandom(8).hex()
        self._closing = False
        self.listener.settimeout(timings.POLL_INTERVAL)  # On macOS, nothing else interrupts accept.
        self._serving = Thread(target=self._serve, daemon=True)
        self._serving.start()

    def _serve(self) -> None:
        """Send the nonce on each new connection, until `close` is called."""
        while not self._closing:
            with suppress(OSError), self.listener.accept()[0] as connection:
                connection.sendall(self.nonce.encode())

    def close(self) -> None:
        """Stop listening, and free the port for rank 0."""
        self._closing = True
        with suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)
        self._serving.join()
        self.listener.close()


def reach(hosts: Sequence[str], port: int, nonce: str) -> list[str]:
    """Return, for each host, the IP at which the `ReservedPort` with this nonce answered, or "".

    A name fails if any of its addresses drops connections silently. A rank that connects before
    rank 0 listens is refused at the good address, moves on to the silent one, and waits there for
    minutes.
    """

    def attempt(host: str) -> str:
        answered = ""
        for ip in resolve(host):
            try:
                with connect(ip, port) as connection:
                    if connection.recv(64) != nonce.encode():
                        return ""
                    answered = answered or ip
            except socket.timeout:
                return ""
            except OSError:
                continue
        return answered

    attempts = [partial(attempt, host) for host in hosts]
    return [ip or "" for ip in each_within(timings.CONNECT, attempts)]


def interfaces() -> dict[str, list[str]]:
    """Return the addresses of each interface that is up. Container and VM bridges come last."""
    import psutil  # It is slow to import, and a job on one host usually starts without it.

    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    families = (socket.AF_INET, socket.AF_INET6)
    found = {}
    for name, entries in psutil.net_if_addrs().items():
        ips = [entry.address for entry in entries if entry.family in families]
        found[name] = [ip for ip in ips if "%" not in ip]  # A `%` marks a link-local address.
    order = sorted(found, key=lambda name: name.startswith(_VIRTUAL_INTERFACES))
    return {name: found[name] for name in order if found[name] and name in up}


def own_addresses() -> list[str]:
    """Return this host's first few addresses, apart from loopback.

    They are the candidates for an address at which other nodes can reach this one.
    """
    addresses = [ip for ips in interfaces().values() for ip in ips if not is_loopback(ip)]
    return addresses[:_MOST_OWN_ADDRESSES]


def source_address(ip: str) -> str:
    """Return the local address from which this host would reach `ip`, or "" if it has no route.

    Connecting a UDP socket only looks up the route. Nothing is sent.
    """
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect((ip, _DISCARD_PORT))
            return str(route.getsockname()[0])
    except OSError:
        return ""


def is_this_host(host: str) -> bool:
    """Return whether a name or address belongs to one of this host's own interfaces.

    This tells whether a rendezvous at that address would be served here, or by another host.
    """
    ips = within(timings.CONNECT, partial(resolve, host)) or []
    return any(is_loopback(ip) or ip == source_address(ip) for ip in ips)


def describe_port_user(port: int) -> str:
    """Describe the process that uses a TCP port, for a message."""
    import psutil

    with suppress(psutil.Error):
        for connection in psutil.net_connections("tcp"):
            if connection.laddr and connection.laddr.port == port and connection.pid:
                return procfs.name_of(connection.pid)
    return "another job, or another user's process"
