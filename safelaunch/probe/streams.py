"""A process's standard output and error: lines that come at once and whole, and where they go."""

from __future__ import annotations

import os
import sys

from . import connection
from .hints import Any
from .safely import quietly

_LONGEST_LINE = 1 << 20

rank: int | None = None  # as far as this process knows
_inodes: set[int] = set()  # of the streams that the supervisor has given the job
_routed_as = -1  # the rank as whose the supervisor takes those, if it does
_keeps: set[int] | None = None  # the ranks that may keep them; None if all do


def install(config: dict[str, str]) -> None:
    global _routed_as, _keeps
    _inodes.update(_numbers(config.get("streams", "")))
    if is_the_jobs(1):
        quietly(_write_whole_lines)
    _routed_as = int(config.get("routed_as", -1))
    _keeps = set(_numbers(config["keeps"])) if "keeps" in config else None
    # Lightning tells its own ranks only their place on the node.
    is_first_node = os.environ.get("NODE_RANK", "0") == "0"
    told = os.environ.get("RANK", os.environ.get("LOCAL_RANK", "") if is_first_node else "")
    if told.isdecimal():
        become(int(told))


def _write_whole_lines() -> None:
    """Make standard output line-buffered, unless the user has asked for none (`python -u`).

    Without a buffer, `print` writes a line and its end apart, and the ranks' lines would mix.
    """
    stdout: Any = sys.__stdout__
    if stdout and not stdout.closed and not stdout.write_through:
        stdout.reconfigure(line_buffering=True)
        stdout._CHUNK_SIZE = _LONGEST_LINE


def prints_errors_to_the_job() -> bool:
    """Return whether `sys.stderr` leads to the job's standard error, and nowhere else."""
    stderr = sys.stderr
    # torch's excepthook collects the text in a buffer, to put `[rank1]:` before each line.
    frame = sys._getframe().f_back
    while frame:
        if frame.f_code.co_name == "_distributed_excepthook":
            stderr = frame.f_locals["old_stderr"]
        frame = frame.f_back
    is_original = stderr is sys.__stderr__ and "write" not in getattr(stderr, "__dict__", ())
    return is_original and is_the_jobs(2)


def _numbers(text: str) -> list[int]:
    return [int(each) for each in text.split(",") if each]


def is_the_jobs(fd: int) -> bool:
    """Not if a parent of this process, or the script, has sent it elsewhere."""
    try:
        return os.fstat(fd).st_ino in _inodes
    except OSError:
        return False


def become(number: int) -> None:
    """A rank that the supervisor has not started hands it a pipe for each of its streams."""
    global rank, _routed_as
    rank = number
    if _keeps is None or number == _routed_as or (_routed_as < 0 and number in _keeps):
        return
    for fd in filter(is_the_jobs, (1, 2)):
        read_end, write_end = os.pipe()
        if connection.hand_over({"kind": "output", "rank": number, "fd": fd}, read_end):
            os.dup2(write_end, fd)
            _inodes.add(os.fstat(fd).st_ino)
            _routed_as = number
        os.close(read_end)
        os.close(write_end)
