"""Bytes on each TCP socket, from the kernel's sock_diag: no counter in /proc has them."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from ..base import timings

_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_TCP_INFO, _BYTES_ACKED_AT = 2, 120  # bytes_received follows it
_CONNECTED = sum(1 << state for state in (1, 4, 5, 8))  # established, or half closed
_MESSAGE_SIZE = 72


class Socket(NamedTuple):
    ports: tuple[int, int]
    moved: int
    unsent: int


def sockets() -> dict[str, Socket] | None:
    """By the name that /proc/PID/fd gives them. None where the kernel will not tell."""
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.settimeout(timings.FILE_ANSWERS)
            families = (socket.AF_INET, socket.AF_INET6)
            return dict(_parse(body) for family in families for body in _dump(kernel, family))
    except (OSError, AttributeError, struct.error):
        return None


def _dump(kernel: socket.socket, family: int) -> Iterator[bytes]:
    query = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_TCP_INFO - 1), _CONNECTED)
    kernel.send(struct.pack("IHH8x", 16 + len(query), _BY_FAMILY, _DUMP_REQUEST) + query)
    while True:
        data, at = kernel.recv(1 << 16), 0
        while at < len(data):
            size, kind = struct.unpack_from("IH", data, at)
            if kind != _BY_FAMILY:  # This is the end, or an error.
                return
            yield data[at + 16 : at + size]
            at += (size + 3) & ~3


def _parse(body: bytes) -> tuple[str, Socket]:
    unsent, _, inode = struct.unpack_from("III", body, 60)
    moved, at = 0, _MESSAGE_SIZE
    while at < len(body):
        size, kind = struct.unpack_from("HH", body, at)
        if kind == _TCP_INFO and size >= _BYTES_ACKED_AT + 20:
            moved = sum(struct.unpack_from("QQ", body, at + 4 + _BYTES_ACKED_AT))
        at += max(4, (size + 3) & ~3)
    return f"socket:[{inode}]", Socket(struct.unpack_from("!HH", body, 4), moved, unsent)
