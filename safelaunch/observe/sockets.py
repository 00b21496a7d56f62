"""List the TCP connections, each with its peer and the bytes that it has moved.

Traffic is a sign of life, and a report names the peer that a rank waits for. No counter in /proc
has those, so this asks the kernel over netlink, as `ss` does. sock_diag(7) describes the messages.
"""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from ..base import timings
from ..base.addresses import bracketed

# Constants from the kernel's headers.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20  # the type of our request, and of each reply that describes a socket
_NLMSG_ERROR = 2
_DUMP_REQUEST = 0x301  # NLM_F_REQUEST | NLM_F_DUMP
_INET_DIAG_INFO = 2  # the attribute that holds a struct tcp_info
_TCP_STATES = {"ESTABLISHED": 1, "SYN_SENT": 2, "FIN_WAIT1": 4, "FIN_WAIT2": 5, "CLOSE_WAIT": 8}
_WANTED_STATES = sum(1 << state for state in _TCP_STATES.values())  # open, opening or half closed
_WANTED_ATTRIBUTES = 1 << (_INET_DIAG_INFO - 1)

# Sizes and offsets, in bytes.
_HEADER_SIZE = 16  # struct nlmsghdr
_ATTRIBUTE_HEADER_SIZE = 4  # struct rtattr
_DESCRIPTION_SIZE = 72  # struct inet_diag_msg, which the attributes follow
_PORTS_AT = 4  # in inet_diag_msg: the local port, and then the remote one
_REMOTE_ADDRESS_AT = 24  # in inet_diag_msg
_INODE_AT = 68  # in inet_diag_msg
_BYTE_COUNTS_AT = 120  # in tcp_info: the bytes sent, and then those received
_BYTE_COUNTS = struct.Struct("QQ")
_RECEIVE_BUFFER_SIZE = 1 << 16


class Tcp(NamedTuple):
    """One TCP connection."""

    ports: tuple[int, int]  # the local one and the remote one
    peer: str  # the remote "host:port"
    moved: int  # bytes so far, in both directions


Connections = dict[str, Tcp]  # by the name that /proc/PID/fd shows, such as "socket:[1234]"


def connections() -> Connections | None:
    """Return the TCP connections in our network namespace, or None if they cannot be listed."""
    try:
        return dict(_parse_socket(body) for body in _query_kernel())
    except (OSError, AttributeError, struct.error):
        return None


def _query_kernel() -> Iterator[bytes]:
    """Yield the kernel's description of each TCP connection, over IPv4 and IPv6."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(timings.FILE_ANSWERS)
        kernel.send(_request(socket.AF_INET))
        yield from _replies(kernel, must_succeed=True)
        kernel.send(_request(socket.AF_INET6))
        yield from _replies(kernel, must_succeed=False)  # IPv6 may be turned off.


def _request(family: int) -> bytes:
    """Return the netlink message that asks for the TCP connections of one address family."""
    body = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, _WANTED_ATTRIBUTES, _WANTED_STATES)
    header = struct.pack("IHH8x", _HEADER_SIZE + len(body), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST)
    return header + body


def _replies(kernel: socket.socket, must_succeed: bool) -> Iterator[bytes]:
    """Yield the body of each reply to one request. If `must_succeed`, raise on an error reply."""
    while True:
        data = kernel.recv(_RECEIVE_BUFFER_SIZE)
        offset = 0
        while offset < len(data):
            size, kind, code = struct.unpack_from("IH10xi", data, offset)
            if kind != _SOCK_DIAG_BY_FAMILY:  # This is the end of the list, or an error.
                if must_succeed and (kind == _NLMSG_ERROR or code < 0):
                    raise OSError(-code, "sock_diag")
                return
            yield data[offset + _HEADER_SIZE : offset + size]
            offset += _aligned(size)


def _aligned(size: int) -> int:
    """Round a size up to a multiple of four, to which netlink pads messages and attributes."""
    return (size + 3) & ~3


def _tcp_info(body: bytes) -> bytes:
    """Return the struct tcp_info among a reply's attributes, or nothing if there is none."""
    offset = _DESCRIPTION_SIZE
    while offset < len(body):
        size, kind = struct.unpack_from("HH", body, offset)
        if kind == _INET_DIAG_INFO:
            return body[offset + _ATTRIBUTE_HEADER_SIZE : offset + size]
        offset += max(_ATTRIBUTE_HEADER_SIZE, _aligned(size))
    return b""


def _parse_socket(body: bytes) -> tuple[str, Tcp]:
    """Return the name and the description of the connection in one reply."""
    # If tcp_info is missing, or too short to have the counts, they read as 0.
    info = _tcp_info(body).ljust(_BYTE_COUNTS_AT + _BYTE_COUNTS.size, b"\0")
    sent, received = _BYTE_COUNTS.unpack_from(info, _BYTE_COUNTS_AT)
    family = body[0]
    local_port, remote_port = struct.unpack_from("!HH", body, _PORTS_AT)
    address_size = 4 if family == socket.AF_INET else 16
    host = socket.inet_ntop(family, body[_REMOTE_ADDRESS_AT : _REMOTE_ADDRESS_AT + address_size])
    (inode,) = struct.unpack_from("I", body, _INODE_AT)
    peer = f"{bracketed(host)}:{remote_port}"
    return f"socket:[{inode}]", Tcp((local_port, remote_port), peer, moved=sent + received)
