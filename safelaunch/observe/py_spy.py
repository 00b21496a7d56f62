"""Stacks by py-spy, where it is installed and may trace."""

from __future__ import annotations

import itertools
import json
import re
from typing import Any

from ..base import blocking, procfs, timings
from ..explain import stacks
from ..model import Frame, Stack

_NOT_THE_JOBS = "^<native|/safelaunch/probe/"


def main_stack(pid: int, with_native: bool) -> Stack:
    """Empty if it cannot be had. This blocks, and native frames stop the process for a moment."""
    with_native &= procfs.stat(pid).status not in ("T", "D")
    argv = ["py-spy", "dump", "--json", "--full-filenames", "--pid", str(pid)]
    argv.append("--native" if with_native else "--nonblocking")
    try:
        threads = json.loads(blocking.ask(argv, timings.STACKS_ARRIVE))
        main = [thread for thread in threads if thread.get("os_thread_id") == pid] or threads[-1:]
        frames = tuple(map(_frame, main[0]["frames"]))
    except (ValueError, LookupError, TypeError, AttributeError):
        return ()
    # Of the native frames, only those above Python's tell what it waits for.
    native_frames = tuple(itertools.takewhile(lambda f: f.file.startswith("<native"), frames))
    python_frames = tuple(frame for frame in frames if not re.search(_NOT_THE_JOBS, frame.file))
    return native_frames + python_frames if stacks.users_frame(python_frames) else ()


def _frame(frame: dict[str, Any]) -> Frame:
    module = frame["module"]
    file = f"<native {module.rpartition('/')[2]}>" if module else frame["filename"]
    return Frame(str(file), int(frame["line"]), str(frame["name"]))
