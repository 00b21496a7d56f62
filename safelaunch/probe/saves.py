"""With --restarts: whether the job has written anything from which it might resume."""

from __future__ import annotations

import builtins
import io
import os

from . import connection, imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Every attempt writes these, however little it gets done.
_ENDINGS = tuple(".log .out .err .csv .jsonl .lock .pid .py .pyc .yaml .yml .wandb".split())
_PARTS = (
    "tfevents",
    "/.cache/",
    "/.triton/",
    "/torchinductor",
    "/wandb/",
    "/logs/",
    "/log.",
    "_log.",
)
_has_told = False


def _note(path: Any) -> None:
    global _has_told
    if _has_told or type(path) is int:
        return
    try:
        text = os.path.abspath(os.fsdecode(path))
    except (TypeError, OSError):
        return
    is_a_devices = text.startswith(("/dev/", "/proc/", "/sys/")) and "/shm/" not in text
    is_a_checkpoint = text.endswith((".pt", ".pth", ".ckpt", ".safetensors", ".distcp"))
    is_routine = is_a_devices or text.endswith(_ENDINGS) or any(part in text for part in _PARTS)
    if is_a_checkpoint or not is_routine:
        _has_told = True
        connection.tell({"kind": "saved"}, standing=True)


class Open:
    """An object, because a function would bind `self` where the built-in does not."""

    __name__ = __qualname__ = "open"

    def __init__(self, original: Any) -> None:
        self.__wrapped__, self.__doc__ = original, original.__doc__

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        opened = self.__wrapped__(file, mode, *args, **kwargs)
        if "w" in mode or "x" in mode:
            _note(file)
        return opened

    def __reduce__(self) -> tuple[object, ...]:
        return eval, ("open",)


def _native(place: int) -> Any:
    def around(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        _note(args[place] if len(args) > place else kwargs.get("filename"))
        return result

    return around


def install() -> None:
    builtins.open = io.open = Open(io.open)
    imports.patch("torch.serialization", "_open_zipfile_writer", _native(0))
    imports.patch("safetensors.torch", "save_file", _native(1))
