"""What the probe does in addition in a process that uses NCCL.

The probe is the part of safelaunch inside the job's processes. It reads the Flight Recorder, which
is torch's log of recent collectives. This module enables that recorder on older versions of torch,
and tracks when it is unsafe to dump. It also reports `torch.save` to the supervisor, the safelaunch
process that watches the ranks.
"""

from __future__ import annotations

import os
import sys

from . import connection, imports
from .hints import Any
from .unpatched import get_ident

_SIZE_VARIABLE = "TORCH_FR_BUFFER_SIZE"
_OLD_SIZE_VARIABLE = "TORCH_NCCL_TRACE_BUFFER_SIZE"  # before torch 2.8
_BLOCKING_WAIT_VARIABLES = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
RECORDER_ENTRIES = 2000  # This is torch's own default from 2.11 on.

in_use = False  # True once this process has created a process group that uses NCCL
_is_capturing = False  # True while a CUDA graph is being captured
_has_captured_a_message = False  # True once a send or receive was issued during a capture


def enable_flight_recorder() -> None:
    """Enable the Flight Recorder on a torch before 2.11, unless the user has chosen its size.

    This is called just before the rendezvous, so that the script has had its chance to choose.
    """
    version = tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))
    is_chosen = _SIZE_VARIABLE in os.environ or _OLD_SIZE_VARIABLE in os.environ
    if version < (2, 11) and not is_chosen:
        # Set only one of the two, because a torch that knows the new name warns about the old one.
        variable = _OLD_SIZE_VARIABLE if version < (2, 8) else _SIZE_VARIABLE
        os.environ[variable] = str(RECORDER_ENTRIES)


def detect(world: Any) -> None:
    """Report the first group that uses NCCL, and install the patches that NCCL needs.

    This is called after each group is created. `world` is torch's table of process groups.
    """
    global in_use
    if not in_use and any("nccl" in backends for backends in world.pg_backend_config.values()):
        in_use = True
        connection.send_message({"kind": "uses_nccl"}, resend=True)
        imports.patch("torch.cuda.graphs", "CUDAGraph.capture_begin", _begin_capture)
        imports.patch("torch.cuda.graphs", "CUDAGraph.capture_end", _end_capture)
        imports.patch("torch.serialization", "_save", _report_saving)


def _report_saving(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap the core of `torch.save`, to report when the thread that trains enters and leaves it.

    `torch.save` holds the GIL while it waits for the GPU. The probe cannot answer during that time,
    so the supervisor must be informed beforehand.
    """
    if get_ident() != connection.main_thread:
        return original(*args, **kwargs)
    connection.send_message({"kind": "is_saving", "is_so": True})
    try:
        return original(*args, **kwargs)
    finally:
        connection.send_message({"kind": "is_saving", "is_so": False})


def _begin_capture(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap `CUDAGraph.capture_begin`, to record that a capture is under way."""
    global _is_capturing
    _is_capturing = True
    return original(*args, **kwargs)


def _end_capture(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap `CUDAGraph.capture_end`, to record that the capture is over."""
    global _is_capturing
    try:
        return original(*args, **kwargs)
    finally:
        _is_capturing = False


def record_send_or_receive() -> None:
    """Record that a send or receive is being issued, in case a CUDA graph is capturing it.

    Once one has been captured, the Flight Recorder is no longer treated as safe to dump.
    """
    global _has_captured_a_message
    if _is_capturing:
        _has_captured_a_message = True


def may_be_dumped() -> bool:
    """Return whether it is safe to make a full dump of NCCL's Flight Recorder.

    A dump queries each entry's CUDA events. That spoils a graph capture that is under way. With
    blocking waits, or once a graph has captured a send or receive, the events may no longer exist.
    """
    uses_blocking_wait = any(os.environ.get(name, "0") != "0" for name in _BLOCKING_WAIT_VARIABLES)
    return not (uses_blocking_wait or _is_capturing or _has_captured_a_message)
