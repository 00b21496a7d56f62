"""Find the file that a process was reading when it failed. Most such errors do not name it.

The path is taken from the variables in the traceback's frames. It is sent to the supervisor (the
safelaunch process that watches the ranks), which puts it in the report. This code runs in the
thread that has failed.
"""

from __future__ import annotations

import _io
import os
import sys

from . import connection, frames, imports
from .hints import Any
from .objects import USER_CODE, attributes, class_name, package_of
from .safely import quietly

# An error counts as a failed read if it has one of these types, or if it was raised below the
# user's code, inside a function that has one of these words in its name.
_READ_ERRORS = """OSError EOFError UnicodeDecodeError JSONDecodeError UnpicklingError BadZipFile
    SafetensorError""".split()
_READING_WORDS = ("load", "read", "open", "decode")
# A variable may hold a path if it has one of these names, or has one of these words in its name.
_PATH_NAMES = ("f", "fp")
_PATH_WORDS = ("path", "file", "fname", "ckpt", "checkpoint")
_OPEN_FILE_TYPES = (_io.FileIO, _io.BufferedReader, _io.TextIOWrapper)
_PATH_LENGTH_LIMIT = 1000


def install() -> None:
    """Look for the path in DataLoader workers too. A worker sends its rank only an error's text."""
    imports.patch("torch._utils", "ExceptionWrapper.__init__", _report_worker_error)


def _report_worker_error(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wrap `ExceptionWrapper.__init__`, which a worker calls while it handles the exception."""
    quietly(report, sys.exc_info()[1])
    return original(*args, **kwargs)


def report(error: Any) -> None:
    """If the error came from reading a file, send the supervisor the path that its frames hold.

    The supervisor shows the text only if such a file exists, so no other text can leak.
    """
    inner_frames = _frames_from_user_code_inwards(error)
    is_in_a_reader = any(_is_reading_function(frame) for frame in inner_frames[1:])
    if not is_in_a_reader and class_name(error) not in _READ_ERRORS:
        return
    for frame in reversed(inner_frames):
        paths = {_path_in(name, value) for name, value in frame.f_locals.items()} - {""}
        if len(paths) == 1:  # A frame with several paths is skipped, since we could only guess.
            connection.send_message({"kind": "failed_read", "path": os.path.abspath(paths.pop())})
            return


def _is_reading_function(frame: Any) -> bool:
    """Return whether the name of a frame's function suggests that it reads a file."""
    name = frame.f_code.co_name.lower()
    return any(word in name for word in _READING_WORDS)


def _frames_from_user_code_inwards(error: Any) -> list[Any]:
    """Return the traceback's frames, from the innermost one of the user's code to the last."""
    found: list[Any] = []
    traceback = frames.traceback_of(error)
    while traceback:
        if package_of(traceback.tb_frame.f_globals) == USER_CODE:
            found.clear()
        found.append(traceback.tb_frame)
        traceback = traceback.tb_next
    return found


def _path_in(name: str, value: Any) -> str:
    """Return the path that a variable holds, or an empty string if it seems to hold none."""
    if type(value) in _OPEN_FILE_TYPES:
        value = value.name
    elif name == "self":  # A PIL image, for example, keeps its path in `self.filename`.
        value = attributes(value).get("filename")
    elif name.startswith("__"):  # A module's `__file__` is not a file that was being read.
        return ""
    elif name not in _PATH_NAMES and not any(word in name.lower() for word in _PATH_WORDS):
        return ""
    if class_name(value) == "PosixPath":
        value = str(value)
    return value if type(value) is str and len(value) < _PATH_LENGTH_LIMIT else ""
