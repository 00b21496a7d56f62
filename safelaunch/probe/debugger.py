"""Make pdb and pudb usable on any rank.

safelaunch gives its standard input only to the first rank that it starts, and the others get
/dev/null. When any rank stops in the debugger, this module connects it to the terminal and puts its
number in the prompt. A lock makes the ranks take turns, so that only one reads the keyboard.
"""

from __future__ import annotations

import _socket
import os
import sys

from . import connection, imports, streams
from .hints import Any
from .safely import quietly
from .unpatched import sleep

# A rank releases the lock for each `next` or `step`, but is normally back at its prompt in much
# less time than this, so it keeps the terminal.
_LOCK_RETRY_SECONDS = 0.25

_has_a_terminal = False  # whether safelaunch's own standard input is a terminal
_holds_the_lock = False


def install(config: dict[str, str]) -> None:
    """Patch pdb and pudb when they are imported."""
    global _has_a_terminal
    _has_a_terminal = "terminal" in config
    imports.patch("pdb", "Pdb.interaction", _interact)
    imports.patch("pudb.debugger", "Debugger.interaction", _interact)


def _interact(original: Any, debugger: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap the debugger's prompt loop, to run it on the terminal while holding the lock."""
    global _holds_the_lock
    if not _has_a_terminal:
        connection.send_message({"kind": "has_no_prompt"})
    if not _has_a_terminal or streams.rank is None or _holds_the_lock:
        return original(debugger, *args, **kwargs)
    lock = _acquire_terminal_lock()
    saved_prompt = getattr(debugger, "prompt", "")  # pudb has no prompt.
    saved_stdin = sys.stdin
    saved_stdin_fd = os.dup(0)
    try:
        _holds_the_lock = True
        debugger.prompt = f"[rank {streams.rank}] {saved_prompt}"
        quietly(_connect_stdin_to_terminal)
        return original(debugger, *args, **kwargs)
    finally:
        _holds_the_lock = False
        debugger.prompt = saved_prompt
        sys.stdin = saved_stdin
        os.dup2(saved_stdin_fd, 0)
        os.close(saved_stdin_fd)
        lock.close()


def _acquire_terminal_lock() -> _socket.socket:
    """Wait until no other rank is at a prompt. Return a socket, which holds the lock until closed.

    The lock is the name of an abstract socket. Only one socket can be bound to a name, and the
    kernel frees the name however the process ends.
    """
    lock = _socket.socket(_socket.AF_UNIX)
    while True:
        try:
            lock.bind(f"\0debugger-of-{connection.address}")
            return lock
        except OSError:
            sleep(_LOCK_RETRY_SECONDS)


def _connect_stdin_to_terminal() -> None:
    """Make descriptor 0 and `sys.stdin` read the terminal, where they now read /dev/null."""
    if _is_dev_null(0):
        with open("/dev/tty", "rb") as terminal:
            os.dup2(terminal.fileno(), 0)
    # multiprocessing and torch replace `sys.stdin` with a file of their own on /dev/null.
    if _is_dev_null(sys.stdin.fileno()):
        sys.stdin = open(0, closefd=False)


def _is_dev_null(fd: int) -> bool:
    return os.path.samestat(os.fstat(fd), os.stat(os.devnull))
