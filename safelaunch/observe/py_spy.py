"""Stacks by py-spy, where it is installed and may trace."""

from __future__ import annotations

import json
import re
from itertools import takewhile

from ..base import blocking, procfs, timings
from ..base.types import Json
from ..base.words import shorten
from ..model import Frame, Helper

_NOT_THE_JOBS = "^<native|/safelaunch/probe/"


def threads(pid: int, with_native: bool = False) -> list[Helper]:
    """The main one first. None if they cannot be had.

    This blocks, and native frames stop the process for a moment.
    """
    with_native &= procfs.stat(pid).status not in ("T", "D")
    argv = ["py-spy", "dump", "--json", "--full-filenames", "--pid", str(pid)]
    argv.append("--native" if with_native else "--nonblocking")
    try:
        found = json.loads(blocking.ask(*argv, seconds=timings.STACKS_ARRIVE))
        return list(map(_thread, reversed(found)))  # Python lists its oldest thread last.
    except (ValueError, LookupError, TypeError, AttributeError):
        return []


def reason_for_failure(pid: int) -> str:
    """Run py-spy on a process that it could not read, and return its message."""
    argv = ["py-spy", "dump", "--nonblocking", "--pid", str(pid)]
    result = blocking.run(argv, timings.STACKS_ARRIVE, with_errors=True)
    return shorten(" ".join(result.output.split()), 300) or "it gave no answer in time"


def _thread(thread: Json) -> Helper:
    frames = tuple(map(_frame, thread["frames"]))
    # Of the native frames, only those above Python's tell what it waits for.
    native_frames = takewhile(lambda frame: frame.file.startswith("<native"), frames)
    python_frames = (frame for frame in frames if not re.search(_NOT_THE_JOBS, frame.file))
    return Helper(thread["thread_name"] or "", (*native_frames, *python_frames))


def _frame(frame: Json) -> Frame:
    module = frame["module"]
    file = f"<native {module.rpartition('/')[2]}>" if module else frame["filename"]
    return Frame(str(file), int(frame["line"]), str(frame["name"]))
