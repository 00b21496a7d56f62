"""Read a process's stacks with py-spy, where that is installed and is allowed to trace.

py-spy reads a process from outside. inspection_source.py uses it for ranks that do not answer, and
foreign.py for jobs that safelaunch did not start. The functions here block.
"""

from __future__ import annotations

import json
import re
from itertools import takewhile

from ..base import blocking, procfs, timings
from ..base.types import Json
from ..base.words import shorten
from ..model import Frame, Helper

_NATIVE_OR_PROBE_FILE = "^<native|/safelaunch/probe/"
_LONGEST_REASON = 300  # characters


def threads(pid: int, with_native: bool = False) -> list[Helper]:
    """Return the process's threads with their stacks, the main one first. Empty if py-spy fails.

    Reading native frames stops the process for a moment. They are left out if it is suspended or in
    an uninterruptible sleep.
    """
    if procfs.stat(pid).status in ("T", "D"):
        with_native = False
    argv = ["py-spy", "dump", "--json", "--full-filenames", "--pid", str(pid)]
    argv.append("--native" if with_native else "--nonblocking")
    try:
        dump = json.loads(blocking.ask(*argv, seconds=timings.STACKS_ARRIVE))
        return [_parse_thread(thread) for thread in reversed(dump)]  # The oldest is listed last.
    except (ValueError, LookupError, TypeError, AttributeError):
        return []


def reason_for_failure(pid: int) -> str:
    """Run py-spy on a process that it could not read, and return its message.

    The message tells the user why there are no stacks, and shows whether tracing is forbidden.
    """
    argv = ["py-spy", "dump", "--nonblocking", "--pid", str(pid)]
    result = blocking.run(argv, timings.STACKS_ARRIVE, with_errors=True)
    return shorten(" ".join(result.output.split()), _LONGEST_REASON) or "it gave no answer in time"


def _parse_thread(thread: Json) -> Helper:
    """Convert one thread of py-spy's JSON, leaving out the frames that are of no interest."""
    frames = [_parse_frame(frame) for frame in thread["frames"]]
    # Of the native frames, only those inside the innermost Python frame show what it waits for.
    native_frames = takewhile(lambda frame: frame.file.startswith("<native"), frames)
    python_frames = (frame for frame in frames if not re.search(_NATIVE_OR_PROBE_FILE, frame.file))
    return Helper(thread["thread_name"] or "", (*native_frames, *python_frames))


def _parse_frame(frame: Json) -> Frame:
    """Convert one frame of py-spy's JSON. A native frame gets the file "<native LIBRARY>"."""
    library = frame["module"]
    file = f"<native {library.rpartition('/')[2]}>" if library else frame["filename"]
    return Frame(str(file), int(frame["line"]), str(frame["name"]))
