"""What the probe adds in a process that uses NCCL."""

from __future__ import annotations

import os
import sys

from . import connection, imports
from .hints import Any
from .unpatched import get_ident

_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
ENTRIES = 2000  # as torch itself keeps, from 2.11 on

in_use = False
_is_capturing = _has_captured_a_message = False


def switch_the_recorder_on() -> None:
    """Just before the rendezvous, so that a script's own choice has been made, and stands."""
    version = tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))
    if version < (2, 11) and not any(name in os.environ for name in _SIZES):
        # A torch that knows the first name warns of the second.
        os.environ[_SIZES[version < (2, 8)]] = str(ENTRIES)


def notice(world: Any) -> None:
    """Called once a group has been made."""
    global in_use
    if not in_use and any("nccl" in each for each in world.pg_backend_config.values()):
        in_use = True
        connection.tell({"kind": "uses_nccl"}, standing=True)
        imports.patch("torch.cuda.graphs", "CUDAGraph.capture_begin", _begin_capture)
        imports.patch("torch.cuda.graphs", "CUDAGraph.capture_end", _end_capture)
        imports.patch("torch.serialization", "_save", _save)


def _save(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """torch.save holds the GIL while it waits for the GPU, so we can only tell beforehand."""
    if get_ident() != connection.main_thread:
        return original(*args, **kwargs)
    connection.tell({"kind": "is_saving", "is_so": True})
    try:
        return original(*args, **kwargs)
    finally:
        connection.tell({"kind": "is_saving", "is_so": False})


def _begin_capture(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    global _is_capturing
    _is_capturing = True
    return original(*args, **kwargs)


def _end_capture(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    global _is_capturing
    try:
        return original(*args, **kwargs)
    finally:
        _is_capturing = False


def notice_message() -> None:
    global _has_captured_a_message
    _has_captured_a_message |= _is_capturing


def may_be_dumped() -> bool:
    """A dump queries CUDA events. That spoils a capture, and after these the events may be gone."""
    blocks = any(os.environ.get(name, "0") != "0" for name in _BLOCKING_WAIT)
    return not (blocks or _is_capturing or _has_captured_a_message)
