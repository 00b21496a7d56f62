"""What is seen of one rank, before anything is made of it.

The first records are a probe's messages. It runs in the user's process, so they are checked against
these annotations like any other input.
"""

from typing import Any, NamedTuple, Optional

from .evidence import NOW, Error, Obstacle, Record, Shape, Stack
from .states import Phase


class Greeting(NamedTuple):
    parent: int
    variables: dict[str, Any]


class Answer(NamedTuple):
    thread: int
    stack: Stack
    sequences: tuple[int, ...]
    status: Optional[dict[str, Any]] = None
    handling: Optional[Error] = None
    uncaught: Optional[Error] = None
    threaded: bool = True  # until a deep poll says otherwise
    debugger: bool = False


class Joining(NamedTuple):
    rank: int
    world: int
    endpoint: str
    state: str  # joining, done or failed
    began: int
    stack: Stack
    debug: str
    late_debug: str


class Leaving(NamedTuple):
    how: str  # destroy, exit or atexit
    at: int
    code: Optional[int]
    stack: Stack
    error: Optional[Error]
    sequences: tuple[int, ...]


class Life(NamedTuple):
    """A process's phase, with the messages that brought it there."""

    phase: Phase = Phase.STARTED
    join: Optional[Joining] = None
    leaving: Optional[Leaving] = None
    left_at: float = NOW


class Usage(NamedTuple):
    """Running totals."""

    cpu: float = 0
    read: float = 0
    written: float = 0  # and sent or received over TCP
    runnable: tuple[int, ...] = ()  # the threads that want a CPU


class Sample(NamedTuple):
    """Each source of evidence fills in its own fields. The defaults mean that it could not."""

    now: float = 0
    stack: Optional[Stack] = None  # None: its probe has not answered
    advanced: bool = False  # its collective counters have changed
    pending: str = ""  # the backend of a pending collective; "?" if there is no recorder
    queued: bool = False  # that collective waits behind other GPU work
    status: str = ""  # the main thread's, as /proc has it
    cpu: float = 0  # of the main thread, and of those that run its backward pass
    moved: int = 0  # bytes, by the main thread
    wakeups: int = 0
    network: Optional[int] = None  # bytes over the process's TCP sockets
    workers: Optional[tuple[int, ...]] = None  # the DataLoader's, if the main thread waits for it
    delegated: Optional[int] = None  # bytes, by the processes that the main thread waits for
    helpers: Optional[Usage] = None  # other threads and processes; None if they were not read
    joining: bool = False  # it has told us that it is in init_process_group
    attended: bool = False  # a person can make it go on
    opaque: bool = False  # it may work out of our sight


class Observation(NamedTuple):
    """All that is known of a rank at one moment, beside its samples."""

    number: int
    host: str
    pid: int
    life: Life = Life()
    shape: Optional[Shape] = None
    own_group: Stack = ()
    answer: Optional[Answer] = None  # its probe's latest
    connected: bool = False  # its probe can still answer
    fresh: bool = False  # and has, since the sample before
    record: Optional[Record] = None  # if no collective has been issued since it was read
    worker: Stack = ()
    dumped: Stack = ()  # by faulthandler, on a crash
    unsent: bool = False  # some of its bytes are still on their way
    others_work: bool = False  # those of the job's processes that are below no rank
    agent_endpoint: str = ""  # where our torchrun meets the other nodes'
    obstacle: Optional[Obstacle] = None
    ended_at: Optional[float] = None
    code: Optional[int] = None
    out_of_memory: bool = False
    final_stack: Stack = ()  # by py-spy or faulthandler, of a rank whose probe is silent
    issued_at: Stack = ()
