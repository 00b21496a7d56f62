"""Report whether this attempt has saved a checkpoint, and whether it has resumed from one.

An attempt is one start of the ranks. These patches are installed only with --restarts. The
supervisor (the safelaunch process that watches the ranks) uses the two facts to decide whether
another restart could get any further.
"""

from __future__ import annotations

import os

from . import connection, imports
from .hints import Any
from .safely import quietly

_job_started_at = 0.0  # by the wall clock


def install(job_started_at: float) -> None:
    """Patch the functions through which torch and safetensors save and load."""
    global _job_started_at
    _job_started_at = job_started_at
    imports.patch("torch.serialization", "_open_zipfile_writer", _report_save)
    imports.patch("safetensors.torch", "save_file", _report_save)
    imports.patch("torch.serialization", "_open_file_like", _report_load)
    imports.patch("safetensors", "safe_open", _report_load)
    imports.patch("torch.optim.optimizer", "Optimizer.load_state_dict", _report_optimizer_load)


def _report_save(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap a function that writes a checkpoint, to report that this attempt has saved."""
    result = original(*args, **kwargs)
    connection.send_message({"kind": "has_saved"}, resend=True)
    return result


def _report_load(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap a function that opens a checkpoint. To read one that this job wrote is to resume."""
    # torch calls `_open_file_like(file, mode)` for writing too.
    is_for_writing = len(args) > 1 and args[1] == "wb"
    file = args[0] if args else kwargs.get("filename")
    if not is_for_writing and quietly(_is_from_this_job, file):
        connection.send_message({"kind": "has_resumed"}, resend=True)
    return original(*args, **kwargs)


def _is_from_this_job(file: Any) -> bool:
    """Return whether a path or an open file was written since the job began."""
    path_or_fd = file.fileno() if hasattr(file, "fileno") else file
    return os.stat(path_or_fd).st_mtime > _job_started_at


def _report_optimizer_load(original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap `Optimizer.load_state_dict`. To load a state that is not empty is to resume."""
    result = original(optimizer, *args, **kwargs)
    if getattr(optimizer, "state", None):
        connection.send_message({"kind": "has_resumed"}, resend=True)
    return result
