"""Count the bytes that each thread sends and receives through Python's sockets.

The kernel has no such counter for a thread, so a rank that is downloading could look stuck to the
supervisor (the safelaunch process that watches the ranks). `answers.py` turns the counting on only
while the supervisor sees no other progress. At any other time the socket methods are Python's own,
so a healthy job is not slowed.
"""

from __future__ import annotations

import _socket
import sys

from .hints import Any, Function
from .unpatched import get_native_id

_METHODS = "recv recv_into recvfrom recvfrom_into recvmsg send sendall sendto sendmsg".split()
_MAX_THREADS = 4096

bytes_by_thread: dict[int, int] = {}  # by the kernel's id for the thread


def add_bytes(size: int) -> None:
    """Add to the calling thread's count."""
    if len(bytes_by_thread) > _MAX_THREADS:
        # Most of these threads have ended. To reset the others is harmless, because a counter that
        # changes is only ever taken as a sign of life.
        bytes_by_thread.clear()
    thread = get_native_id()
    bytes_by_thread[thread] = bytes_by_thread.get(thread, 0) + size


def _bytes_transferred(result: Any, arguments: tuple[Any, ...]) -> int:
    """Return how many bytes a socket method has moved, given its result and its arguments."""
    if result is None:
        # This is `sendall`. It also takes buffers that have no `len`, and those count as one byte.
        data = arguments[0]
        return len(data) if isinstance(data, (bytes, bytearray, memoryview)) else 1
    if type(result) is tuple:  # `recvfrom` and the like return the data or its size first.
        result = result[0]
    return result if type(result) is int else len(result)


def _make_counting_method(original: Function) -> Function:
    """Return a wrapper for a socket method, which counts the bytes that it moves."""

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        add_bytes(_bytes_transferred(result, args))
        return result

    return method


_COUNTING_METHODS = {
    name: _make_counting_method(getattr(_socket.socket, name)) for name in _METHODS
}


def set_counting(is_on: bool) -> None:
    """Add the counting methods to `socket.socket`, or remove them.

    That class inherits these methods from the native `_socket.socket`, so to delete ours restores
    the originals. A method that the script or gevent has replaced is left as it is.
    """
    socket_class = getattr(sys.modules.get("socket"), "socket", None)
    for name, counting_method in _COUNTING_METHODS.items():
        current_method = getattr(socket_class, name, None)
        if is_on and current_method is getattr(_socket.socket, name):
            setattr(socket_class, name, counting_method)
        elif not is_on and current_method is counting_method:
            delattr(socket_class, name)
