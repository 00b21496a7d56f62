"""What a probe says. It runs in the user's process, so this is checked like any other input."""

from typing import Any, NamedTuple, Optional

from ..model import Error, Group, Stack


class Greeting(NamedTuple):
    parent: int
    variables: dict[str, Any]
    pid: int = 0


class Answer(NamedTuple):
    at: int = 0
    stack: Stack = ()
    sequences: tuple[int, ...] = ()  # a count of calls for each group that keeps one
    has_groups: bool = False
    status: Optional[dict[str, Any]] = None  # the recorder's counters
    handling: Optional[Error] = None
    uncaught: Optional[Error] = None
    finished: int = 0  # waits for a Work, by the main thread
    side_calls: int = 0  # collectives that other threads have issued
    is_waiting: bool = False  # for a Work, which no stack shows
    is_a_thread_waiting: bool = False
    polls: int = 0  # of a Work that was not complete
    messages: int = 0  # sends and receives
    cpu: float = 0.0  # of the main thread
    # These are left out while the main thread issues collectives:
    threads_cpu: Optional[float] = None  # of the script's other threads
    awaited_threads: tuple[int, ...] = ()
    # And these, unless it stands still:
    socket_bytes: tuple[tuple[int, int], ...] = ()  # by thread
    is_debugged: bool = False


class Joining(NamedTuple):
    rank: int
    world: int
    endpoint: str
    state: str  # joining, done or failed
    began: int
    stack: Stack
    debug: str
    late_debug: str
    timeout: float = 0.0
    backend: str = "gloo"


class Leaving(NamedTuple):
    how: str  # destroy, exit, raise or atexit
    at: int
    code: Optional[int]
    stack: Stack
    error: Optional[Error]
    sequences: tuple[int, ...]
    groups: tuple[Group, ...] = ()
    message: str = ""  # that it exits with, as argparse does
    has_called_nothing: bool = False  # on the group that it has joined
