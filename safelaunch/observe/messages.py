"""The messages that a probe sends, other than those that are records of model/.

The probe is safelaunch's code inside each of the job's Python processes. Since it shares a process
with the user's code, probes.py checks each message against these annotations like any other input.
The field names are the JSON keys that probe/ writes.

The "main thread" is the one that trains. A `Work` is torch's handle for a collective.
"""

from typing import NamedTuple, Optional

from ..base.types import Json
from ..model import Error, Group, Stack


class Greeting(NamedTuple):
    """The first message on each connection."""

    parent: int  # the pid of the process's parent
    variables: Json  # RANK, WORLD_SIZE and the like, as they were when the probe was loaded
    pid: int = 0  # needed only where the kernel does not tell us who has connected


class Answer(NamedTuple):
    """The reply to the question that is asked at each sample. Its counts are running totals."""

    at: int = 0  # when it was made, by time.monotonic_ns()
    stack: Stack = ()  # of the main thread
    sequences: tuple[int, ...] = ()  # the number of calls on each group that counts them
    has_torch: bool = False  # The process has imported torch.
    has_groups: bool = False  # It has a process group.
    # The Flight Recorder's counters, as text that changes when a collective completes. None if the
    # probe has left them out, as it does while calls are being issued.
    status: Optional[str] = None
    handling: Optional[Error] = None  # the exception that the main thread is handling
    uncaught: Optional[Error] = None  # the last exception that nothing caught (sys.last_value)
    finished: int = 0  # the main thread's calls of Work.wait that have ended
    side_calls: int = 0  # collectives that other threads have issued
    is_waiting: bool = False  # The main thread is in Work.wait, which no stack shows.
    is_a_thread_waiting: bool = False  # Another thread is in Work.wait.
    polls: int = 0  # the main thread's calls of Work.is_completed that returned False
    messages: int = 0  # sends and receives
    step: Optional[int] = None  # optimizer steps so far, if any are known
    main: int = 0  # the kernel's id of the main thread
    cpu: float = 0.0  # the CPU seconds of the main thread
    # These two are left out while the main thread issues collectives.
    threads_cpu: Optional[float] = None  # the CPU seconds of the script's other threads
    awaited_threads: tuple[int, ...] = ()  # the kernel's ids of threads that the main one waits for
    # These two come only in reply to ASK_PROGRESS_AND_SOCKETS, which is for idle processes.
    socket_bytes: tuple[tuple[int, int], ...] = ()  # each thread's id, with its socket bytes
    is_debugged: bool = False  # A debugger has paused one of the threads.


class Leaving(NamedTuple):
    """The message that a process is leaving its group or is exiting. It may send several."""

    how: str  # "destroy" (destroy_process_group), "exit" (sys.exit), "raise" or "atexit"
    at: int  # when, by time.monotonic_ns()
    code: Optional[int]  # the exit code; None if this message does not give one
    stack: Stack  # where it is leaving from
    error: Optional[Error]  # the exception that was being handled, or was not caught
    sequences: tuple[int, ...]  # as in Answer
    groups: tuple[Group, ...] = ()  # the process groups that it still has
    step: Optional[int] = None  # as in Answer
    message: str = ""  # the text that it exits with, as from sys.exit("...") or argparse
    has_called_nothing: bool = False  # It has joined a group, and has made no call on it.


class Reaped(NamedTuple):
    """The message that a process has collected the exit status of one of its children."""

    pid: int  # of the child
    status: int  # its exit code, negative for a signal


class OutputPipe(NamedTuple):
    """The message that comes with the read end of a pipe, which carries one output of a rank."""

    rank: int
    fd: int  # the rank's descriptor that writes to the pipe: 1 or 2
