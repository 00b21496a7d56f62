"""What a rank's main thread waits for, when that is not a call of torch.distributed.

observe/wait_kinds.py works this out from the thread's stack and its system call.
"""

from enum import Enum
from typing import NamedTuple


class Awaited(str, Enum):
    """The kind of thing that a thread waits for."""

    NOTHING = "nothing"  # The thread is running.
    LOADER = "loader"  # a batch from a DataLoader's workers
    THREAD = "thread"  # the end of another thread
    QUEUE = "queue"  # a queue.Queue
    RESULT = "result"  # the result of a future or a pool
    EVENT = "event"  # an Event or a Condition of the threading module
    LOCK = "lock"  # a lock of Python's or of a native library, which look alike
    CHILD = "child"  # a child process
    PROCESS = "process"  # another process, on a pipe or on a queue or lock of multiprocessing
    FILE_LOCK = "file lock"  # a lock by flock or fcntl
    ANSWER = "answer"  # the other end of a connected socket
    CALLER = "caller"  # a connection to a listening socket
    INPUT = "input"  # standard input or a terminal, other than as in PROMPT
    PROMPT = "prompt"  # input from the terminal, while the job is in its foreground
    READER = "reader"  # a reader for what the thread is writing
    FILES = "files"  # a call into a file system or a driver
    SYNC = "sync"  # a file system that is writing out its buffers, as in fsync
    SLEEP = "sleep"  # the end of a sleep
    SIGNAL = "signal"  # a signal, as in pause or sigwait
    POLL = "poll"  # a poll or select, on descriptors that we cannot see
    UNKNOWN = "unknown"  # The kernel does not show the thread's system call.


class Wait(NamedTuple):
    """What a thread waits for."""

    kind: Awaited = Awaited.NOTHING
    target: str = ""  # the address, file or process; empty if not known
    holder: int = 0  # for FILE_LOCK, the pid that holds the lock; 0 if not known
