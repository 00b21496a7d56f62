"""What a probe says. It runs in the user's process, so this is checked like any other input."""

from typing import NamedTuple, Optional

from ..base.types import Json
from ..model import Error, Group, Stack


class Greeting(NamedTuple):
    parent: int
    variables: Json
    pid: int = 0


class Answer(NamedTuple):
    at: int = 0
    stack: Stack = ()
    sequences: tuple[int, ...] = ()  # a count of calls for each group that keeps one
    has_torch: bool = False
    has_groups: bool = False
    status: Optional[str] = None  # the recorder's counters
    handling: Optional[Error] = None
    uncaught: Optional[Error] = None
    finished: int = 0  # waits for a Work, by the main thread
    side_calls: int = 0  # collectives that other threads have issued
    is_waiting: bool = False  # for a Work, which no stack shows
    is_a_thread_waiting: bool = False
    polls: int = 0  # of a Work that was not complete
    messages: int = 0  # sends and receives
    step: Optional[int] = None  # optimizer steps so far
    main: int = 0  # the kernel's id of the thread that trains, which we call the main one
    cpu: float = 0.0  # of that thread
    # These are left out while the main thread issues collectives:
    threads_cpu: Optional[float] = None  # of the script's other threads
    awaited_threads: tuple[int, ...] = ()
    # And these, unless it stands still:
    socket_bytes: tuple[tuple[int, int], ...] = ()  # by thread
    is_debugged: bool = False


class Leaving(NamedTuple):
    how: str  # destroy, exit, raise or atexit
    at: int
    code: Optional[int]
    stack: Stack
    error: Optional[Error]
    sequences: tuple[int, ...]
    groups: tuple[Group, ...] = ()
    step: Optional[int] = None
    message: str = ""  # that it exits with, as argparse does
    has_called_nothing: bool = False  # on the group that it has joined


class Reaped(NamedTuple):
    pid: int
    status: int


class OutputPipe(NamedTuple):
    """It comes with a pipe, which brings what that rank writes to that descriptor."""

    rank: int
    fd: int
