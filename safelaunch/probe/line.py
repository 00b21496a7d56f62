"""The probe's connection to its supervisor, and the thread that listens on it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import faulthandler
import os
from _json import encode_basestring_ascii

# Bound now, because gevent and its like replace these in their modules.
from _thread import allocate_lock, get_ident, get_native_id, start_new_thread
from fcntl import F_DUPFD_CLOEXEC, fcntl
from os import close, fstat, getpid, getppid

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Answerer = Callable[[str], dict[str, object]]

STACK_SIGNAL = getattr(_signal, "SIGRTMAX", 0) - 3  # SIGUSR1 and SIGUSR2 belong to the user
_VARIABLES = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("LOCAL_WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"),
)

address = ""
main_thread = get_ident()
variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
_standing: dict[str, dict[str, object]] = {}  # told again over a new connection
_line: _Line | None = None
_report_crashes = not faulthandler.is_enabled()


class Json(bytes):
    """Text that is JSON already."""


class _Line(_socket.socket):
    inode = 0

    def __init__(self) -> None:
        low = _socket.socket(_socket.AF_UNIX)
        try:
            low.setblocking(False)  # a supervisor that is stopped must not hold up the script
            low.connect("\0" + address)
            super().__init__(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, _high_copy(low.fileno()))
        finally:
            low.close()
        self.setblocking(True)
        self.inode = fstat(self.fileno()).st_ino
        self.sending = allocate_lock()

    def __del__(self) -> None:
        """Never close: by now the descriptor may be one of the script's."""

    def is_ours(self) -> bool:
        try:
            return fstat(self.fileno()).st_ino == self.inode
        except OSError:
            return False


def _high_copy(fd: int) -> int:
    for lowest in (900, 200):
        try:
            return fcntl(fd, F_DUPFD_CLOEXEC, lowest)
        except OSError:
            continue
    return fcntl(fd, F_DUPFD_CLOEXEC, 20)


def connect(answer: Answerer) -> bool:
    """Make sure that this process has a line and a thread, and say whether it has."""
    if _line or not address:
        return bool(_line)
    line = _open()
    if line:
        # The thread inherits this mask, so it never takes a signal that the script waits for.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            start_new_thread(_serve, (line, answer))
        except RuntimeError:
            pass  # no more threads are allowed; exits and crashes are still told
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    return bool(line)


def _open() -> _Line | None:
    global _line
    try:
        _line = line = _Line()
    except OSError:
        _line = None
        return None
    # All threads at once would be more telling, but that dump can crash a busy process.
    faulthandler.register(STACK_SIGNAL, line.fileno(), all_threads=False)
    if _report_crashes:
        faulthandler.enable(line.fileno(), all_threads=False)
    tell({"kind": "hello", "parent": getppid(), "variables": variables})
    for message in list(_standing.values()):
        tell(message)
    return line


def forget() -> None:
    """In a forked child: let go of the parent's line."""
    global _line, main_thread
    line, _line, main_thread = _line, None, get_ident()
    _standing.clear()
    if line:
        faulthandler.unregister(STACK_SIGNAL)
        if line.is_ours():
            # The number stays taken, since faulthandler may still write to it.
            null = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null, line.fileno(), inheritable=False)
            close(null)


def _serve(line: _Line | None, answer: Answerer) -> None:
    pid, thread = getpid(), get_native_id()
    try:
        while line and getpid() == pid:
            question = line.recv(1) if line.is_ours() else b""
            if not line.is_ours():  # the script closed every descriptor
                line = _open()
            elif not question:
                return
            else:
                message = answer(question.decode())
                message["thread"] = thread
                text = _encode(message) + b"\n"
                with line.sending:
                    if line.is_ours():
                        line.sendall(text, _socket.MSG_NOSIGNAL)
    except BaseException:
        return  # the supervisor takes silence for missing evidence


def tell(message: dict[str, object], standing: bool = False) -> None:
    """Send from one of the script's threads, which must never wait long for us."""
    if standing:
        _standing[str(message["kind"])] = message
    line = _line
    if line and line.is_ours() and line.sending.acquire(timeout=0.2):
        try:
            line.send(_encode(message) + b"\n", _socket.MSG_NOSIGNAL | _socket.MSG_DONTWAIT)
        except OSError:
            pass
        finally:
            line.sending.release()


def _encode(value: object) -> bytes:
    """JSON, without the json module: the script may have a json.py of its own."""
    if isinstance(value, str):
        return encode_basestring_ascii(value).encode()
    if isinstance(value, Json):
        return value
    if isinstance(value, dict):
        return b"{%s}" % b",".join([_encode(k) + b":" + _encode(v) for k, v in value.items()])
    if isinstance(value, (list, tuple)):
        return b"[%s]" % b",".join(map(_encode, value))
    return b"null" if value is None else str(value).lower().encode()
