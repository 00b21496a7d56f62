"""What a rank's main thread waits for, outside torch.distributed."""

from enum import Enum
from typing import NamedTuple


class Awaited(str, Enum):
    NOTHING = "nothing"  # It runs.
    LOADER = "loader"
    THREAD = "thread"
    QUEUE = "queue"
    RESULT = "result"  # of a future or a pool
    EVENT = "event"
    LOCK = "lock"  # Python's own or a library's, which look alike
    CHILD = "child"
    PROCESS = "process"  # on a pipe, or on one of multiprocessing's queues and locks
    FILE_LOCK = "file lock"
    ANSWER = "answer"  # on a socket
    CALLER = "caller"  # on a socket that listens
    INPUT = "input"
    PROMPT = "prompt"  # input from the terminal, while the job is in its foreground
    READER = "reader"  # of what it writes
    FILES = "files"  # a call into a file system or a driver
    SYNC = "sync"  # a file system has been told to write out what it holds
    SLEEP = "sleep"
    SIGNAL = "signal"
    POLL = "poll"  # of descriptors that we cannot see
    UNKNOWN = "unknown"  # The kernel does not say.


class Wait(NamedTuple):
    kind: Awaited = Awaited.NOTHING
    target: str = ""  # an address, a file or a process
    holder: int = 0  # the pid that has a file lock
