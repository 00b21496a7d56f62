"""The probe's connection to its supervisor, and the thread that listens on it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import faulthandler
import os
import sys
from _json import encode_basestring_ascii, make_encoder
from fcntl import F_DUPFD_CLOEXEC, fcntl
from os import close, fstat, getpid, getppid

from . import sockets
from .hints import Function, Json
from .unpatched import (
    FIRST_THREAD,
    allocate_lock,
    get_ident,
    get_native_id,
    sleep,
    start_new_thread,
)

STACK_SIGNAL = getattr(_signal, "SIGRTMAX", 0) - 3  # SIGUSR1 and SIGUSR2 belong to the user.
_MOMENT = 0.005
_MOMENTS_TO_REPLY = 400
_AT_ONCE = getattr(_socket, "MSG_NOSIGNAL", 0) | _socket.MSG_DONTWAIT
_VARIABLES = """RANK LOCAL_RANK NODE_RANK WORLD_SIZE MASTER_ADDR MASTER_PORT LOCAL_WORLD_SIZE
    TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS""".split()
# The json module's own encoder, without that module: the script may have a json.py of its own.
_encoder = make_encoder(None, str, encode_basestring_ascii, None, ":", ",", False, False, True)

address = ""
only_below = 0  # where threads are scarce, the supervisor's pid
first_thread = FIRST_THREAD  # the one that the process started with
main_thread = first_thread  # the one that trains
main_id = getpid()  # as the kernel knows that thread
is_starting = False  # Our thread has yet to run.
variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
_standing: dict[str, Json] = {}  # told again over a new connection
_current: _Socket | None = None
_replies: list[bytes] = []
_has_a_thread = False
_report_crashes = not faulthandler.is_enabled()


class _Socket(_socket.socket):
    inode = 0

    def __init__(self) -> None:
        low = _socket.socket(_socket.AF_UNIX)
        try:
            low.setblocking(False)  # A supervisor that is stopped must not hold up the script.
            low.connect("\0" + address)
            super().__init__(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, high_copy(low.fileno()))
        finally:
            low.close()
        self.setblocking(True)
        self.inode = fstat(self.fileno()).st_ino
        self.sending = allocate_lock()
        self.unsent = bytearray()

    def __del__(self) -> None:
        """Never close: by now the descriptor may be one of the script's."""

    def is_ours(self) -> bool:
        try:
            return fstat(self.fileno()).st_ino == self.inode
        except OSError:
            return False


def high_copy(fd: int) -> int:
    """Duplicate a descriptor to a high number, away from those that a script may count on."""
    return fcntl(fd, F_DUPFD_CLOEXEC, min(900, os.sysconf("SC_OPEN_MAX") * 3 // 4))


def connect(answer: Function, is_a_rank: bool = False) -> bool:
    """Make sure that this process has a connection, and say whether it has.

    Where threads are scarce, a worker gets none to answer questions. It still tells of its end.
    """
    global is_starting, _has_a_thread
    sock = _current or (_open() if address else None)
    if sock and not _has_a_thread and (is_a_rank or only_below in (0, getppid())):
        _has_a_thread = True
        # The thread inherits this mask, so it never takes a signal that the script waits for.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            is_starting = True
            start_new_thread(_serve, (sock, answer))
        except RuntimeError:
            is_starting = False
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    return bool(sock)


def _open() -> _Socket | None:
    global _current
    try:
        _current = sock = _Socket()
    except OSError:
        _current = None
        return None
    # All threads at once would be more telling, but that dump can crash a busy process.
    faulthandler.register(STACK_SIGNAL, sock.fileno(), all_threads=False)
    if _report_crashes:
        # It is lost by then, and if a native thread has crashed, only this shows the main one.
        faulthandler.enable(sock.fileno(), all_threads=True)
    tell({"kind": "hello", "pid": getpid(), "parent": getppid(), "variables": variables})
    for message in list(_standing.values()):
        tell(message)
    return sock


def follow(ident: int, kernels_id: int) -> None:
    global main_thread, main_id
    main_thread = ident
    main_id = kernels_id


def forget() -> None:
    """In a forked child: let go of the parent's connection."""
    global _current, first_thread, _has_a_thread
    sock, _current, first_thread, _has_a_thread = _current, None, get_ident(), False
    follow(first_thread, getpid())
    _standing.clear()
    if sock:
        faulthandler.unregister(STACK_SIGNAL)
        if sock.is_ours():
            # The number stays taken, since faulthandler may still write to it.
            null = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null, sock.fileno(), inheritable=False)
            close(null)


def _serve(sock: _Socket | None, answer: Function) -> None:
    global is_starting, _has_a_thread
    pid, thread, is_starting = getpid(), get_native_id(), False
    try:
        while sock and getpid() == pid:
            question = sock.recv(1) if sock.is_ours() else b""
            if not sock.is_ours():  # The script has closed every descriptor.
                sock = _open()
            elif not question:
                return
            elif question in b"yn":
                _replies.append(question)
            else:
                message = answer(question.decode())
                message["thread"] = thread
                sock.unsent += _encode(message)
                with sock.sending:
                    if sock.is_ours():
                        sock.sendall(text := bytes(sock.unsent), _socket.MSG_NOSIGNAL)
                        del sock.unsent[: len(text)]
    except BaseException:
        return  # The supervisor takes silence for missing evidence.
    finally:
        _has_a_thread = False
        sockets.watch(False)  # The process may outlive its supervisor.


def tell(message: Json, standing: bool = False) -> None:
    """From one of the script's threads, which never waits long. What is left goes with the next."""
    if standing:
        _standing[str(message["kind"])] = message
    if not (sock := _current) or not sock.is_ours():
        return
    sock.unsent += _encode(message)
    if sock.sending.acquire(timeout=0.2):
        try:
            del sock.unsent[: sock.send(bytes(sock.unsent), _AT_ONCE)]
        except BlockingIOError:
            pass
        except OSError:
            sock.unsent.clear()
        finally:
            sock.sending.release()


def may(request: Json) -> bool:
    """With no supervisor to answer within two seconds, it may."""
    _replies.clear()
    tell(request)
    for _ in range(_MOMENTS_TO_REPLY):
        if _replies or not _has_a_thread:
            break
        sleep(_MOMENT)
    return _replies != [b"n"]


def hand_over(message: Json, fd: int) -> bool:
    """Says whether the supervisor now has a copy of that descriptor."""
    if not (sock := _current) or not sock.is_ours() or not sock.sending.acquire(timeout=1):
        return False
    try:
        rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, fd.to_bytes(4, sys.byteorder)
        return not sock.unsent and bool(sock.sendmsg([_encode(message)], [rights], _AT_ONCE))
    except OSError:
        return False
    finally:
        sock.sending.release()


def _encode(message: Json) -> bytes:
    return "".join([*_encoder(message, 0), "\n"]).encode()
