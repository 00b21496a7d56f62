"""TCP sockets, from the kernel's sock_diag: no counter in /proc has their bytes or their peers."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from ..base import timings
from ..base.addresses import bracketed

_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST, _ERROR = 4, 20, 0x301, 2
_TCP_INFO = 2
_BYTES_AT = 120  # where that has the bytes sent, and then those received
_CONNECTED = sum(1 << state for state in (1, 2, 4, 5, 8))  # established, dialling or half closed
_MESSAGE_SIZE = 72


class Tcp(NamedTuple):
    ports: tuple[int, int]  # ours and theirs
    peer: str
    moved: int  # bytes, both ways


Connections = dict[str, Tcp]  # by the name that /proc/PID/fd gives them


def connections() -> Connections | None:
    """None where the kernel will not tell."""
    wanted = socket.IPPROTO_TCP, 1 << (_TCP_INFO - 1), _CONNECTED
    queries = [struct.pack("BBBxI48x", each, *wanted) for each in (socket.AF_INET, socket.AF_INET6)]
    try:
        return dict(map(_parse, _dump(queries)))
    except (OSError, AttributeError, struct.error):
        return None


def _dump(queries: list[bytes]) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(timings.FILE_ANSWERS)
        for query in queries:
            kernel.send(struct.pack("IHH8x", 16 + len(query), _BY_FAMILY, _DUMP_REQUEST) + query)
            yield from _replies(kernel, must_work=query is queries[0])  # IPv6 may be turned off.


def _replies(kernel: socket.socket, must_work: bool) -> Iterator[bytes]:
    while True:
        data = kernel.recv(1 << 16)
        at = 0
        while at < len(data):
            size, kind, code = struct.unpack_from("IH10xi", data, at)
            if kind != _BY_FAMILY:  # This is the end, or an error.
                if must_work and (kind == _ERROR or code < 0):
                    raise OSError(-code, "sock_diag")
                return
            yield data[at + 16 : at + size]
            at += (size + 3) & ~3


def _info(body: bytes) -> bytes:
    at = _MESSAGE_SIZE
    while at < len(body):
        size, kind = struct.unpack_from("HH", body, at)
        if kind == _TCP_INFO:
            return body[at + 4 : at + size]
        at += max(4, (size + 3) & ~3)
    return b""


def _parse(body: bytes) -> tuple[str, Tcp]:
    counts = struct.unpack_from("QQ", _info(body).ljust(_BYTES_AT + 16, b"\0"), _BYTES_AT)
    family = body[0]
    ports = struct.unpack_from("!HH", body, 4)
    host = socket.inet_ntop(family, body[24 : 28 if family == socket.AF_INET else 40])
    name = f"socket:[{struct.unpack_from('I', body, 68)[0]}]"
    return name, Tcp(ports, f"{bracketed(host)}:{ports[1]}", sum(counts))
