"""Find the file that a process was reading when it failed. Most such errors do not name it."""

from __future__ import annotations

import _io
import os
import sys

from . import connection, frames, imports
from .hints import Any
from .objects import USERS, attributes, class_of, package_of
from .safely import quietly

_READERS = ("load", "read", "open", "decode")  # parts of a function's name
_READ_ERRORS = """OSError EOFError UnicodeDecodeError JSONDecodeError UnpicklingError BadZipFile
    SafetensorError""".split()
_PATH_NAMES = ("path", "file", "fname", "ckpt", "checkpoint")  # parts of a variable's name
_OPEN_FILES = (_io.FileIO, _io.BufferedReader, _io.TextIOWrapper)


def install() -> None:
    # A DataLoader's worker sends only the text of its error to the rank.
    imports.patch("torch._utils", "ExceptionWrapper.__init__", _tell_from_a_worker)


def _tell_from_a_worker(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    quietly(tell, sys.exc_info()[1])
    return original(*args, **kwargs)


def tell(error: Any) -> None:
    """If the error came from reading a file, tell the supervisor the path that its frames hold.

    The supervisor shows the text only if such a file exists, so no other text can leak.
    """
    inner_frames = _frames_from_the_users(error)
    names = (frame.f_code.co_name.lower() for frame in inner_frames[1:])
    is_a_read = any(reader in name for name in names for reader in _READERS)
    if not is_a_read and class_of(error) not in _READ_ERRORS:
        return
    for frame in reversed(inner_frames):
        paths = {_path_in(name, value) for name, value in frame.f_locals.items()} - {""}
        if len(paths) == 1:  # With several, we could only guess.
            connection.tell({"kind": "failed_read", "path": os.path.abspath(paths.pop())})
            return


def _frames_from_the_users(error: Any) -> list[Any]:
    """Return the traceback's frames from the user's innermost one inwards."""
    found: list[Any] = []
    traceback = frames.traceback_of(error)
    while traceback:
        if package_of(traceback.tb_frame.f_globals) == USERS:
            found.clear()
        found.append(traceback.tb_frame)
        traceback = traceback.tb_next
    return found


def _path_in(name: str, value: Any) -> str:
    """Return the path that a variable holds, or an empty text."""
    if type(value) in _OPEN_FILES:
        value = value.name
    elif name == "self":  # as for an image of PIL's
        value = attributes(value).get("filename")
    elif name.startswith("__"):
        return ""
    elif name not in ("f", "fp") and not any(part in name.lower() for part in _PATH_NAMES):
        return ""
    if class_of(value) == "PosixPath":
        value = str(value)
    return value if type(value) is str and len(value) < 1000 else ""
