"""How a supervisor finds its leader, and how the two prove that they belong to the same job.

The leader is the supervisor that decides for the job, and a peer is any other. An invitation holds
the leader's addresses and a secret token. A peer gets one in any of four ways:

- from a variable, if the leader has started it through srun;
- from a private file that the leader writes to the user's cache folder, if that folder is shared;
- from SAFELAUNCH_TOKEN and rank 0's address, with ports that are derived from the job's name;
- from a secret that the probes have read from torch's store (`Link.use_secret`).

In the handshake each side sends a nonce, and an HMAC of both nonces. The token is never sent.
"""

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

# The lengths of a nonce and of a proof as they are sent, in hexadecimal digits.
NONCE_LENGTH = 32
PROOF_LENGTH = 64

_FIRST_PORTS = range(30000, 32700)  # A job's name picks the first of its known ports from these.
_MAX_FILE_BYTES = 1 << 16
_GROUP_AND_OTHERS = 0o077  # permission bits


class Invitation(NamedTuple):
    """Where a leader listens, and the secret that admits a peer."""

    hosts: tuple[str, ...]  # A peer tries every port on every host.
    ports: tuple[int, ...]
    token: str
    job: str = ""  # The job's name is part of each proof, so that one token can serve many jobs.

    def proof(self, role: str, leaders_nonce: bytes, peers_nonce: bytes) -> bytes:
        """Return the HMAC by which one side, "leader" or "peer", shows that it holds the token."""
        text = b"\0".join([role.encode(), leaders_nonce, peers_nonce, os.fsencode(self.job)])
        return hmac.new(os.fsencode(self.token), text, "sha256").hexdigest().encode()


def nonce() -> bytes:
    """Return `NONCE_LENGTH` random hexadecimal digits."""
    return os.urandom(NONCE_LENGTH // 2).hex().encode()


def _digest(job: str) -> str:
    return hashlib.sha256(os.fsencode(job)).hexdigest()


def known_ports(job: str) -> tuple[int, ...]:
    """Return the ports at which this job's leader can be found without a shared file."""
    first = _FIRST_PORTS[int(_digest(job), 16) % len(_FIRST_PORTS)]
    return first, first + 1, first + 2


def _path(environ: Environ, job: str) -> str:
    """Return the path of the file that holds this job's invitation."""
    return os.path.join(cache_folder(environ), f"link-{_digest(job)[:32]}.json")


def parse(text: bytes) -> Invitation:
    """Decode an invitation from JSON. Raise `Malformed` if the text is not one."""
    return wire.decode(Invitation, wire.parse(text))


def publish(environ: Environ, invitation: Invitation) -> None:
    """Write the invitation to a file that only this user can read. This blocks.

    Peers that share the user's cache folder read it to find the leader and to learn the token.
    """
    path = _path(environ, invitation.job)
    with suppress(OSError):  # Peers that have SAFELAUNCH_TOKEN do not need the file.
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        blocking.replace(path, wire.encode(invitation).decode(), 0o600)


def withdraw(environ: Environ, job: str) -> None:
    """Delete the job's invitation file, if there is one. This blocks.

    The leader does this as it closes the link, after which the invitation is of no use.
    """
    with suppress(OSError):
        os.unlink(_path(environ, job))


def look_up(environ: Environ, job: str, master: str) -> list[Invitation]:
    """Return the invitations to try: the file's, and one for SAFELAUNCH_TOKEN. This blocks.

    `master` is rank 0's host. The file is ignored unless it is this user's, and private.
    """
    found = []
    path = _path(environ, job)
    with suppress(OSError, Malformed):
        # Unless the folder is listed, NFS goes on answering from its cache that there is no file.
        os.listdir(os.path.dirname(path))
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid == os.geteuid() and not status.st_mode & _GROUP_AND_OTHERS:
                found.append(parse(file.read(_MAX_FILE_BYTES))._replace(job=job))
    if environ.get(TOKEN) and master:
        found.append(Invitation((master,), known_ports(job), environ[TOKEN], job))
    return found


def set_socket_options(connection: socket.socket) -> None:
    """Make a connection send without delay, and close if its data is not acknowledged in time.

    The kernel of a suspended supervisor still acknowledges data, so its connection stays open.
    The connection to one that is cut off from the network closes.
    """
    with suppress(OSError, AttributeError):  # Only Linux has TCP_USER_TIMEOUT.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        milliseconds = int(timings.LINK_DEAD * 1000)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
