"""The probe's connection to its supervisor, and the thread that listens on it.

The probe is the part of safelaunch inside the job's Python processes, and the supervisor is the
safelaunch process that watches them. They talk over an abstract Unix socket, whose other end is in
observe/probes.py:

- The supervisor sends single bytes. A byte is a request (see answers.py), or the `y` or `n` that
  replies to `ask_permission`.
- The probe sends one line of JSON for each message. Its thread sends the answers to requests, and
  the script's own threads report events with `send_message`.
- faulthandler writes stack dumps to the same socket, as plain text.

A script may close every descriptor and then reuse the number of ours. So the socket has a high
number, and its inode is checked before each use.

This module also holds which thread is "the main thread": the one that trains. threads.py decides.
"""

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

# This signal makes faulthandler dump a stack, even while a native call holds the GIL. It is a
# real-time signal, because SIGUSR1 and SIGUSR2 belong to the user.
STACK_SIGNAL = getattr(_signal, "SIGRTMAX", 0) - 3

_YES = b"y"
_NO = b"n"
# `ask_permission` waits for the reply for about two seconds.
_REPLY_POLL_SECONDS = 0.005
_REPLY_POLLS = 400
# How long one of the script's threads may wait for another thread to finish sending.
_MESSAGE_LOCK_SECONDS = 0.2
_DESCRIPTOR_LOCK_SECONDS = 1
_HIGH_DESCRIPTOR = 900
_SIZE_OF_C_INT = 4
# Flags for a send that neither blocks nor raises SIGPIPE.
_WITHOUT_BLOCKING = getattr(_socket, "MSG_NOSIGNAL", 0) | _socket.MSG_DONTWAIT
_LAUNCH_VARIABLES = """RANK LOCAL_RANK NODE_RANK WORLD_SIZE MASTER_ADDR MASTER_PORT LOCAL_WORLD_SIZE
    TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS""".split()
# The json module's C encoder. The probe cannot import `json` itself, because the script may have a
# json.py of its own. The arguments are: markers, default, string encoder, indent, key separator,
# item separator, sort_keys, skipkeys and allow_nan.
_encoder = make_encoder(None, str, encode_basestring_ascii, None, ":", ",", False, False, True)

address = ""  # the name of the supervisor's socket; empty if there is none
# On a machine that allows few threads, this is the supervisor's pid, and only that process's
# children and the ranks get a probe thread. Otherwise it is 0, and every process gets one.
only_children_of = 0
first_thread = FIRST_THREAD  # the ident of the thread that the process started with
main_thread = first_thread  # the ident of the thread that trains
main_native_id = getpid()  # the kernel's id for the thread that trains
is_thread_starting = False  # True from the creation of the probe's thread until it begins to run
# The launcher's variables, as they were when the probe started.
launch_variables = {name: os.environ[name] for name in _LAUNCH_VARIABLES if name in os.environ}
_messages_to_resend: dict[str, Json] = {}  # by kind; these are sent again on a new connection
_current: _Socket | None = None  # the connection, if there is one
_replies: list[bytes] = []  # the supervisor's replies to `ask_permission`
_has_a_thread = False
# If the user has enabled faulthandler, crash dumps keep going where the user wants them.
_report_crashes = not faulthandler.is_enabled()


class _Socket(_socket.socket):
    """A connection to the supervisor, on a high descriptor."""

    inode = 0

    def __init__(self) -> None:
        """Connect, or raise OSError."""
        low = _socket.socket(_socket.AF_UNIX)
        try:
            low.setblocking(False)  # A supervisor that is stopped must not block the script.
            low.connect("\0" + address)
            super().__init__(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, duplicate_high(low.fileno()))
        finally:
            low.close()
        self.setblocking(True)
        self.inode = fstat(self.fileno()).st_ino
        self.sending = allocate_lock()  # held by the thread that is writing to the socket
        self.unsent = bytearray()  # encoded messages that have not been written yet

    def __del__(self) -> None:
        """Leave the descriptor open, because by now its number may be one of the script's."""

    def is_ours(self) -> bool:
        """Return whether the descriptor is still this socket, and has not been closed or reused."""
        try:
            return fstat(self.fileno()).st_ino == self.inode
        except OSError:
            return False


def duplicate_high(fd: int) -> int:
    """Duplicate a descriptor to a high number, away from those that a script may count on."""
    lowest_number = min(_HIGH_DESCRIPTOR, os.sysconf("SC_OPEN_MAX") * 3 // 4)
    return fcntl(fd, F_DUPFD_CLOEXEC, lowest_number)


def connect(answer: Function, is_a_rank: bool = False) -> bool:
    """Connect and start the probe's thread, unless that is done. Return whether we are connected.

    The thread calls `answer` for each request. Where threads are scarce (see `only_children_of`), a
    worker process gets no thread. It then answers no requests, but still reports its exit.
    """
    sock = _current
    if not sock and address:
        sock = _open()
    if not sock:
        return False
    if not _has_a_thread and (is_a_rank or only_children_of in (0, getppid())):
        _start_thread(sock, answer)
    return True


def _start_thread(sock: _Socket, answer: Function) -> None:
    """Start the probe's thread with all signals blocked. Go on without it if it cannot start."""
    global is_thread_starting, _has_a_thread
    _has_a_thread = True
    # The thread inherits this mask, so it never takes a signal that the script is waiting for.
    old_mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        is_thread_starting = True
        start_new_thread(_serve, (sock, answer))
    except RuntimeError:
        is_thread_starting = False
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, old_mask)


def _open() -> _Socket | None:
    """Open a new connection, and introduce this process on it. Return None if that fails."""
    global _current
    try:
        _current = sock = _Socket()
    except OSError:
        _current = None
        return None
    # A dump of all threads would show more, but it can crash a busy process.
    faulthandler.register(STACK_SIGNAL, sock.fileno(), all_threads=False)
    if _report_crashes:
        # After a crash the process is lost anyway, so all threads are dumped. If a native thread
        # has crashed, that is the only way to see the main thread's stack.
        faulthandler.enable(sock.fileno(), all_threads=True)
    send_message(
        {"kind": "hello", "pid": getpid(), "parent": getppid(), "variables": launch_variables}
    )
    for message in list(_messages_to_resend.values()):
        send_message(message)
    return sock


def set_main_thread(ident: int, native_id: int) -> None:
    """Record which thread trains, by Python's ident and by the kernel's id for it."""
    global main_thread, main_native_id
    main_thread = ident
    main_native_id = native_id


def reset_after_fork() -> None:
    """Drop the parent's connection in a forked child, whose only thread becomes the main one."""
    global _current, first_thread, _has_a_thread
    sock = _current
    _current = None
    _has_a_thread = False
    first_thread = get_ident()
    set_main_thread(first_thread, getpid())
    _messages_to_resend.clear()
    if sock:
        faulthandler.unregister(STACK_SIGNAL)
        if sock.is_ours():
            # Point the descriptor at /dev/null rather than close it. faulthandler may still write
            # a crash dump to that number, so the script must not get it for a file of its own.
            null = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null, sock.fileno(), inheritable=False)
            close(null)


def _serve(sock: _Socket | None, answer: Function) -> None:
    """Answer the supervisor's requests until the connection ends. This is the probe's thread."""
    global is_thread_starting, _has_a_thread
    pid = getpid()
    native_id = get_native_id()
    is_thread_starting = False
    try:
        while sock and getpid() == pid:
            request = sock.recv(1) if sock.is_ours() else b""
            if not sock.is_ours():  # The script has closed our descriptor, so reconnect.
                sock = _open()
            elif not request:  # The supervisor has closed the connection.
                return
            elif request in (_YES, _NO):
                _replies.append(request)
            else:
                message = answer(request.decode())
                message["thread"] = native_id  # This key also marks the message as an answer.
                sock.unsent += _encode(message)
                with sock.sending:
                    if sock.is_ours():
                        # Other threads may append to `unsent` meanwhile, so remove only this much.
                        data = bytes(sock.unsent)
                        sock.sendall(data, _socket.MSG_NOSIGNAL)
                        del sock.unsent[: len(data)]
    except BaseException:
        # End the thread silently. The supervisor treats a missing answer as missing evidence.
        return
    finally:
        _has_a_thread = False
        # Remove the socket patches, because the process may outlive its supervisor.
        sockets.set_counting(False)


def send_message(message: Json, resend: bool = False) -> None:
    """Send a message to the supervisor, without making the calling thread wait for long.

    Whatever cannot be sent at once is sent with the next message or answer. With `resend`, the
    latest message of this kind is sent again if the probe has to open a new connection.
    """
    if resend:
        _messages_to_resend[str(message["kind"])] = message
    sock = _current
    if not sock or not sock.is_ours():
        return
    sock.unsent += _encode(message)
    if sock.sending.acquire(timeout=_MESSAGE_LOCK_SECONDS):
        try:
            sent = sock.send(bytes(sock.unsent), _WITHOUT_BLOCKING)
            del sock.unsent[:sent]
        except BlockingIOError:
            pass
        except OSError:
            sock.unsent.clear()
        finally:
            sock.sending.release()


def ask_permission(request: Json) -> bool:
    """Send a yes-or-no question, and return False only if the supervisor replies no.

    If no reply comes within two seconds, or there is no thread to read one, the result is True.
    """
    _replies.clear()
    send_message(request)
    for _ in range(_REPLY_POLLS):
        if _replies or not _has_a_thread:
            break
        sleep(_REPLY_POLL_SECONDS)
    return _replies != [_NO]


def send_descriptor(message: Json, fd: int) -> bool:
    """Send a message with a descriptor attached. Return whether it was sent.

    This is how the supervisor gets a pipe with a rank's output, or its log of the lines it has run.
    """
    sock = _current
    if not sock or not sock.is_ours():
        return False
    if not sock.sending.acquire(timeout=_DESCRIPTOR_LOCK_SECONDS):
        return False
    try:
        if sock.unsent:  # This message would land in the middle of one that is partly sent.
            return False
        rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, fd.to_bytes(_SIZE_OF_C_INT, sys.byteorder)
        return bool(sock.sendmsg([_encode(message)], [rights], _WITHOUT_BLOCKING))
    except OSError:
        return False
    finally:
        sock.sending.release()


def _encode(message: Json) -> bytes:
    """Return a message as one line of JSON."""
    return "".join([*_encoder(message, 0), "\n"]).encode()
