"""With --restarts: whether the job has saved anything from which it might resume."""

from __future__ import annotations

from . import connection, imports
from .hints import Any


def install() -> None:
    imports.patch("torch.serialization", "_open_zipfile_writer", _save)
    imports.patch("safetensors.torch", "save_file", _save)


def _save(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    connection.tell({"kind": "has_saved"}, standing=True)
    return result
