"""Set up this process's standard output and error: their buffering, and where they lead.

Standard output is made line-buffered, so that each line appears at once and in one piece.

With --log-ranks or --show-ranks, the supervisor (the safelaunch process that watches the ranks)
reads a rank's output through pipes. It creates those itself for a rank that it starts. A rank that
torchrun or the script has started creates its own, and sends them to the supervisor.

"The job's streams" are the files and pipes that the supervisor has given to the job, or reads from
it. A stream that the script or a parent process has redirected elsewhere is never touched.
"""

from __future__ import annotations

import os
import sys

from . import connection
from .hints import Any
from .safely import quietly

_STDOUT = 1
_STDERR = 2
_MAX_LINE_BYTES = 1 << 20  # A longer line may be written in pieces.

rank: int | None = None  # this process's rank, or None while it does not know of one
_job_inodes: set[int] = set()  # the inodes of the job's streams
_piped_as_rank = -1  # the rank under which the supervisor reads our output; -1 if it does not
_unpiped_ranks: set[int] | None = None  # the ranks that need no pipes; None if no rank needs any


def install(config: dict[str, str]) -> None:
    """Set the buffering, and redirect the output if this process's rank is known already."""
    global _piped_as_rank, _unpiped_ranks
    _job_inodes.update(_parse_numbers(config.get("streams", "")))
    if _is_job_stream(_STDOUT):
        quietly(_write_whole_lines)
    _piped_as_rank = int(config.get("routed_as", -1))
    _unpiped_ranks = set(_parse_numbers(config["keeps"])) if "keeps" in config else None
    rank_text = _rank_in_environment()
    if rank_text.isdecimal():
        set_rank(int(rank_text))


def _rank_in_environment() -> str:
    """Return this process's rank as its variables give it, or an empty string."""
    if "RANK" in os.environ:
        return os.environ["RANK"]
    # The ranks that Lightning starts get no RANK. On the first node, it equals their LOCAL_RANK.
    if os.environ.get("NODE_RANK", "0") == "0":
        return os.environ.get("LOCAL_RANK", "")
    return ""


def _write_whole_lines() -> None:
    """Make standard output line-buffered, unless the user has asked for no buffer (`python -u`).

    Without a buffer, `print` writes a line and its end apart, and the ranks' lines would mix.
    """
    stdout: Any = sys.__stdout__
    if stdout and not stdout.closed and not stdout.write_through:
        stdout.reconfigure(line_buffering=True)
        stdout._CHUNK_SIZE = _MAX_LINE_BYTES


def prints_errors_to_the_job() -> bool:
    """Return whether `sys.stderr` leads to the job's standard error, and nowhere else.

    Only then may a traceback be left out because another rank has printed the same one.
    """
    stderr = sys.stderr
    # torch's excepthook replaces `sys.stderr` by a buffer for a moment, to put `[rank1]:` before
    # each line. If it is our caller, look at the stream that it has saved.
    frame = sys._getframe().f_back
    while frame:
        if frame.f_code.co_name == "_distributed_excepthook":
            stderr = frame.f_locals["old_stderr"]
        frame = frame.f_back
    if stderr is not sys.__stderr__:
        return False
    has_patched_write = "write" in getattr(stderr, "__dict__", ())
    return not has_patched_write and _is_job_stream(_STDERR)


def _parse_numbers(text: str) -> list[int]:
    """Return the numbers in a comma-separated list, which may end in a comma."""
    return [int(each) for each in text.split(",") if each]


def _is_job_stream(fd: int) -> bool:
    """Return whether a descriptor is one of the job's streams, and has not been redirected."""
    try:
        return os.fstat(fd).st_ino in _job_inodes
    except OSError:
        return False


def set_rank(number: int) -> None:
    """Record this process's rank, and pipe its output to the supervisor if that is needed."""
    global rank, _piped_as_rank
    rank = number
    if _unpiped_ranks is None or number == _piped_as_rank:
        return
    # A process that has inherited another rank's pipes needs its own, whichever rank it is.
    if _piped_as_rank < 0 and number in _unpiped_ranks:
        return
    for fd in (_STDOUT, _STDERR):
        if not _is_job_stream(fd):
            continue
        read_end, write_end = os.pipe()
        if connection.send_descriptor({"kind": "output", "rank": number, "fd": fd}, read_end):
            os.dup2(write_end, fd)
            _job_inodes.add(os.fstat(fd).st_ino)
            _piped_as_rank = number
        os.close(read_end)
        os.close(write_end)
