"""Listening and dialling. Only trying an address tells whether it works."""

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


def listen(port: int = 0) -> socket.socket:
    """On every interface and both families, as torch's store does."""
    if socket.has_dualstack_ipv6():
        family = socket.AF_INET6
        return socket.create_server(("", port), family=family, backlog=4096, dualstack_ipv6=True)
    return socket.create_server(("", port), backlog=4096)


def resolve(host: str) -> list[str]:
    """IPv6 first, which is the order in which torch tries them."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return []
    return sorted(dict.fromkeys(str(row[4][0]) for row in found), key=lambda ip: ":" not in ip)


def connect(host: str, port: int) -> socket.socket:
    error: OSError = socket.gaierror("the name does not resolve")
    for ip in resolve(host):
        try:
            return socket.create_connection((ip, port), timings.CONNECT)
        except OSError as failure:
            error = failure
    raise error


def obstacle(host: str, port: int) -> Obstacle | None:
    """Why a connection cannot be made, if it cannot."""

    def attempt() -> list[Obstacle]:
        try:
            connect(host, port).close()
        except OSError as error:
            text = (error.strerror or str(error)).lower()
            return [Obstacle(text, is_refusal=isinstance(error, ConnectionRefusedError))]
        return []

    found = within(timings.DIAL, attempt)
    return Obstacle("timed out") if found is None else first(found)


class ReservedPort:
    """Gives a nonce to whoever connects, so that they know that they have reached us."""

    def __init__(self, port: int = 0) -> None:
        self.listener = listen(port)
        self.port: int = self.listener.getsockname()[1]
        self.nonce = os.urandom(8).hex()
        self._closing = False
        self.listener.settimeout(timings.POLL_INTERVAL)  # On macOS, nothing else interrupts accept.
        self._serving = Thread(target=self._serve, daemon=True)
        self._serving.start()

    def _serve(self) -> None:
        while not self._closing:
            with suppress(OSError), self.listener.accept()[0] as visitor:
                visitor.sendall(self.nonce.encode())

    def close(self) -> None:
        self._closing = True
        with suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)
        self._serving.join()
        self.listener.close()


def reach(hosts: Sequence[str], port: int, nonce: str) -> list[str]:
    """For each host, the address at which the beacon answered, or nothing.

    One silent address spoils a name: a rank that comes before rank 0 listens is refused at the
    good one, goes on to the silent one, and waits there for minutes.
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
    """The addresses of the interfaces that are up; those of containers' bridges come last."""
    import psutil  # It is slow to load, and a job on one host starts without it.

    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    families = (socket.AF_INET, socket.AF_INET6)
    found = {}
    for name, every in psutil.net_if_addrs().items():
        found[name] = [a.address for a in every if a.family in families and "%" not in a.address]
    order = sorted(found, key=lambda name: name.startswith(("docker", "br-", "virbr", "veth")))
    return {name: found[name] for name in order if found[name] and name in up}


def own_addresses() -> list[str]:
    return [ip for ips in interfaces().values() for ip in ips if not is_loopback(ip)][:16]


def source_address(ip: str) -> str:
    """Our end of the route to an address. Nothing is sent."""
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect((ip, 9))
            return str(route.getsockname()[0])
    except OSError:
        return ""


def is_this_host(host: str) -> bool:
    ips = within(timings.CONNECT, partial(resolve, host)) or []
    return any(is_loopback(ip) or ip == source_address(ip) for ip in ips)


def holder(port: int) -> str:
    import psutil

    with suppress(psutil.Error):
        for each in psutil.net_connections("tcp"):
            if each.laddr and each.laddr.port == port and each.pid:
                return procfs.name_of(each.pid)
    return "another job, or another user's process"
