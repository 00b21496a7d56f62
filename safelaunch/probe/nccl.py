"""What the probe adds in a process that uses NCCL, where a waiting thread spins at any line."""

from __future__ import annotations

import os
import sys
from _collections import deque  # type: ignore[import-not-found]
from time import time_ns

from . import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_ENTRIES = 2000  # as torch itself keeps, from 2.11 on
IS_AWAITED, HAS_RETURNED = 7, 8  # places in a message

in_use = False
batch = 0  # when the batch of sends and receives that is open began
messages: deque[list[Any]] = deque(maxlen=_ENTRIES)  # as model.Message has them
_totals: dict[tuple[str, int], list[int]] = {}  # by group and peer: received, sent
_is_capturing = _has_captured_a_message = False
_turns: Turns | None = None


def switch_the_recorder_on() -> None:
    """Just before the rendezvous, so that a script's own choice has been made, and stands."""
    version = tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))
    if version < (2, 11) and not any(name in os.environ for name in _SIZES):
        # A torch that knows the first name warns of the second.
        os.environ[_SIZES[version < (2, 8)]] = str(_ENTRIES)


def notice(world: Any) -> None:
    """Called once a group has been made."""
    global in_use, _turns
    if not in_use and any("nccl" in each for each in world.pg_backend_config.values()):
        in_use = True
        imports.after("torch.cuda.graphs", _patch_graphs)
        _turns = Turns(sys.modules["ctypes"])


def forget() -> None:
    """In a forked child, which can use none of its parent's groups."""
    global in_use, _turns
    in_use, _turns = False, None


class Turns:
    """Counts the looks after which the main thread has run Python.

    No stack tells a loop from one long call. But the interpreter runs a pending call before the
    main thread's next bytecode, and this one is C, only adds to a counter, and needs no signal.
    """

    def __init__(self, ctypes: Any) -> None:
        library, self._count, self._asked = ctypes.PyDLL(None), ctypes.c_int(), 0
        self._ask, self._post = library.Py_AddPendingCall, library.sem_post
        self._read, self._into = library.sem_getvalue, ctypes.byref(self._count)
        library.malloc.restype = ctypes.c_void_p
        self._semaphore = ctypes.c_void_p(library.malloc(64))  # It outlasts any pending call.
        library.sem_init(self._semaphore, 0, 0)

    def look(self) -> int:
        self._read(self._semaphore, self._into)
        if self._count.value == self._asked and not self._ask(self._post, self._semaphore):
            self._asked += 1
        return int(self._count.value)


def turns() -> int | None:
    return _turns.look() if _turns else None


def _patch_graphs(module: Any) -> None:
    def begin(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        global _is_capturing
        _is_capturing = True
        return original(*args, **kwargs)

    def end(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        global _is_capturing
        try:
            return original(*args, **kwargs)
        finally:
            _is_capturing = False

    imports.wrap(module.CUDAGraph, "capture_begin", begin)
    imports.wrap(module.CUDAGraph, "capture_end", end)


def may_be_dumped() -> bool:
    """A dump queries CUDA events. That spoils a capture, and after these the events may be gone."""
    blocks = any(os.environ.get(name, "0") != "0" for name in _BLOCKING_WAIT)
    return not (blocks or _is_capturing or _has_captured_a_message)


def begin_message(group: str, peer: int, sends: bool) -> list[Any]:
    """The recorder has neither a message's true peer, nor whether the script has waited for it."""
    global _has_captured_a_message
    _has_captured_a_message |= _is_capturing
    totals = _totals.setdefault((group, peer), [0, 0])
    messages.append(message := [time_ns(), group, peer, sends, *totals, batch, False, False])
    totals[sends] += 1
    return message


def forget_messages() -> None:
    """The groups of a new rendezvous have the old ones' names."""
    messages.clear()
    _totals.clear()
