"""Which lines of the user's code a rank has run, and the branches that only some ranks took."""

from enum import Enum
from typing import NamedTuple, Optional

from .frames import Frame


class LinesRun(NamedTuple):
    """The lines that one rank has ever run. 50,000 of them take about 70 kB."""

    files: tuple[tuple[str, str], ...]  # each path, with a bit for each line, in hexadecimal
    # The lines that it ran first most recently: the file's index, the line, and the time in µs.
    newest: tuple[tuple[int, int, int], ...] = ()


class Relevance(str, Enum):
    """How a branch bears on a fault."""

    UNKNOWN = "unknown"
    SKIPS_A_CALL = "skips a call"  # It jumps past a line at which a collective is made.
    LEADS_TO_THE_CALL = "leads to the call"  # The call that the other ranks lack is made in it.
    LEADS_TO_THE_ERROR = "leads to the error"
    NAMED_BY_THE_ERROR = "named by the error"  # It has the key or name that the error quotes.


class Branch(NamedTuple):
    """The body of an `if`, `else`, loop or `except` that some ranks ran and others did not."""

    ranks: tuple[int, ...]  # that ran it
    others: tuple[int, ...]  # that reached its heading, and never ran it
    heading: Frame
    test: str  # the heading's text, such as `if rank == 0`
    lines: tuple[Frame, ...]  # that those ranks ran in it
    shown: Frame  # the one of them to show
    span: tuple[int, int]  # its first and last line
    is_else: bool = False
    jump: str = ""  # how it leaves the usual path: continue, break, return, exit or except
    jumps_past: tuple[int, int] = (0, 0)  # the first and last line that this leaves out
    jumps_past_backward: bool = False  # One of those calls backward().
    first_run_at: int = 0  # in µs, by the rank's clock; 0 if that was long ago
    calls_ago: Optional[int] = None  # the collectives that its first rank has issued since
    is_exclusive: bool = True  # Every rank of the job was compared, so no other has run it.
    relevance: Relevance = Relevance.UNKNOWN
