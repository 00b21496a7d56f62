"""How a supervisor finds its leader, and how each proves to the other that it is of the job."""

import hashlib
import hmac
import os
import socket
from contextlib import suppress
from typing import NamedTuple

from ..base import blocking, timings, wire
from ..base.types import Environ
from ..base.wire import Malformed
from ..plan import TOKEN
from ..sites.machine import cache_folder


class Invitation(NamedTuple):
    hosts: tuple[str, ...]
    ports: tuple[int, ...]
    token: str
    job: str = ""  # so that one token may serve many jobs

    def proof(self, role: str, leaders_nonce: bytes, peers_nonce: bytes) -> bytes:
        text = b"\0".join([role.encode(), leaders_nonce, peers_nonce, os.fsencode(self.job)])
        return hmac.new(os.fsencode(self.token), text, "sha256").hexdigest().encode()


def nonce() -> bytes:
    return os.urandom(16).hex().encode()


def digest(job: str) -> str:
    return hashlib.sha256(os.fsencode(job)).hexdigest()


def known_ports(job: str) -> tuple[int, ...]:
    """Where a leader listens when no file can tell the others."""
    first = 30000 + int(digest(job), 16) % 2700
    return first, first + 1, first + 2


def _path(environ: Environ, job: str) -> str:
    return os.path.join(cache_folder(environ), f"link-{digest(job)[:32]}.json")


def read(text: bytes) -> Invitation:
    return wire.decode(Invitation, wire.parse(text))


def publish(environ: Environ, invitation: Invitation) -> None:
    path = _path(environ, invitation.job)
    with suppress(OSError):  # Peers that have the token can do without it.
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        blocking.replace(path, wire.encode(invitation).decode(), 0o600)


def withdraw(environ: Environ, job: str) -> None:
    with suppress(OSError):
        os.unlink(_path(environ, job))


def look_up(environ: Environ, job: str, master: str) -> list[Invitation]:
    found = []
    path = _path(environ, job)
    with suppress(OSError, Malformed):
        os.listdir(os.path.dirname(path))  # Or NFS goes on saying that there is no such file.
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid == os.geteuid() and not status.st_mode & 0o077:
                found.append(read(file.read(1 << 16))._replace(job=job))
    if environ.get(TOKEN) and master:
        found.append(Invitation((master,), known_ports(job), environ[TOKEN], job))
    return found


def tune(connection: socket.socket) -> None:
    """A peer that is stopped still acknowledges; one that is cut off closes the connection."""
    with suppress(OSError, AttributeError):  # Only Linux has the second.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        milliseconds = int(timings.LINK_DEAD * 1000)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
