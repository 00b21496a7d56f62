"""pdb on any rank: it gets the terminal, the ranks take turns, and the prompt says whose it is."""

from __future__ import annotations

import _socket
import os
import sys

from . import connection, imports, streams
from .hints import Any
from .safely import quietly
from .unpatched import sleep

_TURN_ASKED_EVERY = 0.25  # seconds; a rank that only steps is back at its prompt much sooner

_has_a_terminal = _has_the_turn = False


def install(config: dict[str, str]) -> None:
    global _has_a_terminal
    _has_a_terminal = "terminal" in config
    imports.patch("pdb", "Pdb.interaction", _interact)
    imports.patch("pudb.debugger", "Debugger.interaction", _interact)


def _interact(original: Any, debugger: Any, /, *args: Any, **kwargs: Any) -> Any:
    global _has_the_turn
    if not _has_a_terminal:
        connection.tell({"kind": "has_no_prompt"})
    if not _has_a_terminal or streams.rank is None or _has_the_turn:
        return original(debugger, *args, **kwargs)
    turn = _take_the_turn()
    prompt = getattr(debugger, "prompt", "")  # pudb has none.
    stdin = sys.stdin
    own_input = os.dup(0)
    try:
        _has_the_turn = True
        debugger.prompt = f"[rank {streams.rank}] {prompt}"
        quietly(_read_the_terminal)
        return original(debugger, *args, **kwargs)
    finally:
        _has_the_turn, debugger.prompt, sys.stdin = False, prompt, stdin
        os.dup2(own_input, 0)
        os.close(own_input)
        turn.close()


def _take_the_turn() -> _socket.socket:
    """Only one socket can have a name, and the kernel frees it however its process ends."""
    turn = _socket.socket(_socket.AF_UNIX)
    while True:
        try:
            turn.bind(f"\0debugger-of-{connection.address}")
            return turn
        except OSError:
            sleep(_TURN_ASKED_EVERY)


def _read_the_terminal() -> None:
    if _is_null(0):
        with open("/dev/tty", "rb") as terminal:
            os.dup2(terminal.fileno(), 0)
    if _is_null(sys.stdin.fileno()):  # multiprocessing and torch have put their own in its place.
        sys.stdin = open(0, closefd=False)


def _is_null(fd: int) -> bool:
    return os.path.samestat(os.fstat(fd), os.stat(os.devnull))
