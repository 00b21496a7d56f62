"""With --restarts: tell the supervisor whether this attempt has saved, and whether it has resumed.

Those two facts show whether another restart could get any further.
"""

from __future__ import annotations

import os

from . import connection, imports
from .hints import Any
from .safely import quietly

_job_started_at = 0.0


def install(job_started_at: float) -> None:
    global _job_started_at
    _job_started_at = job_started_at
    imports.patch("torch.serialization", "_open_zipfile_writer", _save)
    imports.patch("safetensors.torch", "save_file", _save)
    imports.patch("torch.serialization", "_open_file_like", _load)
    imports.patch("safetensors", "safe_open", _load)
    imports.patch("torch.optim.optimizer", "Optimizer.load_state_dict", _load_optimizer)


def _save(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    connection.tell({"kind": "has_saved"}, standing=True)
    return result


def _load(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_for_writing = args[1:2] == ("wb",)
    file = args[0] if args else kwargs.get("filename")
    if not is_for_writing and quietly(_is_from_this_job, file):
        connection.tell({"kind": "has_resumed"}, standing=True)
    return original(*args, **kwargs)


def _is_from_this_job(file: Any) -> bool:
    """Return whether a path or an open file was written since the job began."""
    return os.stat(file.fileno() if hasattr(file, "fileno") else file).st_mtime > _job_started_at


def _load_optimizer(original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(optimizer, *args, **kwargs)
    if getattr(optimizer, "state", None):
        connection.tell({"kind": "has_resumed"}, standing=True)
    return result
