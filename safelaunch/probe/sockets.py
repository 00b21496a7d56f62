"""The bytes on Python's sockets, which no counter in the kernel has by thread.

They are counted only while the rank stands still. At any other time the methods are Python's own.
"""

from __future__ import annotations

import _socket
import sys

from .hints import Any, Function
from .unpatched import get_native_id

_NAMES = "recv recv_into recvfrom recvfrom_into recvmsg send sendall sendto sendmsg".split()
_MOST_THREADS = 4096

moved: dict[int, int] = {}  # by thread


def count(size: int) -> None:
    if len(moved) > _MOST_THREADS:
        moved.clear()  # Most have ended. For the rest, a counter that changes only shows life.
    thread = get_native_id()
    moved[thread] = moved.get(thread, 0) + size


def _size(result: Any, arguments: tuple[Any, ...]) -> int:
    if result is None:  # sendall, which also takes buffers that have no length
        return len(arguments[0]) if isinstance(arguments[0], (bytes, bytearray, memoryview)) else 1
    result = result[0] if type(result) is tuple else result
    return result if type(result) is int else len(result)


def _counting(original: Function) -> Function:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        count(_size(result, args))
        return result

    return method


_COUNTING = {name: _counting(getattr(_socket.socket, name)) for name in _NAMES}


def watch(is_on: bool) -> None:
    """A method that the script or gevent has replaced is left as it is."""
    kind = getattr(sys.modules.get("socket"), "socket", None)
    for name, counting in _COUNTING.items():
        present = getattr(kind, name, None)
        if is_on and present is getattr(_socket.socket, name):
            setattr(kind, name, counting)
        elif not is_on and present is counting:
            delattr(kind, name)
