"""Which lines of the user's code a rank has run, and the branches that only some ranks took.

observe/line_log.py reads a `LinesRun` for a rank. explain/branches.py compares those of different
ranks to find each `Branch`. Both are only for reports.
"""

from enum import Enum
from typing import NamedTuple, Optional

from .frames import Frame


class LinesRun(NamedTuple):
    """The lines that one rank has ever run. 50,000 of them take about 70 kB."""

    # Each file's path, with a bit mask in hexadecimal. Bit N is set if line N has run.
    files: tuple[tuple[str, str], ...]
    # The lines that have most recently run for the first time, oldest first. Each is the file's
    # index into `files`, the line, and the time in µs on the rank's wall clock.
    newest: tuple[tuple[int, int, int], ...] = ()


class Relevance(str, Enum):
    """How a branch is connected to the fault that is being reported."""

    UNKNOWN = "unknown"  # No connection has been found.
    SKIPS_A_CALL = "skips a call"  # It jumps past a line at which a collective is made.
    LEADS_TO_THE_CALL = "leads to the call"  # The call that the other ranks lack is made in it.
    LEADS_TO_THE_ERROR = "leads to the error"
    NAMED_BY_THE_ERROR = "named by the error"  # It contains the key or name that the error quotes.


class Branch(NamedTuple):
    """The body of an `if`, `else`, loop or `except` that some ranks ran and others did not."""

    ranks: tuple[int, ...]  # the ranks that ran it
    others: tuple[int, ...]  # the ranks that reached its heading, and never ran it
    heading: Frame  # the line of the `if`, loop or `except`
    test: str  # the heading's text, such as `if rank == 0`
    lines: tuple[Frame, ...]  # the lines in it that were run
    shown: Frame  # the one of those lines that a report shows
    span: tuple[int, int]  # its first and last line
    is_else: bool = False  # It is the `else` of that heading.
    # How it leaves the usual path: "continue", "break", "return", "exit" or "except". Empty if it
    # does not.
    jump: str = ""
    jumps_past: tuple[int, int] = (0, 0)  # the first and last line that the jump skips
    jumps_past_backward: bool = False  # One of the skipped lines calls backward().
    first_run_at: int = 0  # in µs on the rank's wall clock; 0 if that was long ago
    # How many collectives one of `ranks` has issued since it first ran the branch, if known.
    calls_ago: Optional[int] = None
    is_exclusive: bool = True  # Every rank of the job was compared, so no other has run it.
    relevance: Relevance = Relevance.UNKNOWN
