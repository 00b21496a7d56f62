"""Describe what a rank waits for outside torch.distributed, such as a lock or a socket."""

from ..base.words import shorten
from ..model import Awaited, Condition

_TARGET_WIDTH = 100
# The keys of both tables are the values of `Awaited`.
_WITHOUT_A_TARGET = {
    "loader": "waits for its DataLoader",
    "thread": "waits for a thread",
    "queue": "waits on a queue",
    "result": "waits for a task's result",
    "event": "waits for an event",
    "lock": "waits for a lock, or inside native code",
    "child": "waits for a child process",
    "process": "waits for another process",
    "file lock": "waits for a file lock",
    "answer": "waits for an answer on a socket",
    "caller": "waits for a connection",
    "input": "waits for input",
    "prompt": "waits at a prompt",
    "reader": "waits for the reader of its output",
    "files": "waits for a file system or a driver",
    "sync": "waits for its files to be written out",
    "sleep": "sleeps",
    "signal": "waits for a signal",
    "poll": "waits on sockets or pipes",
    "unknown": "waits for something that the kernel does not show",
}
# For waits whose target is known: a process, a file or an address.
_WITH_A_TARGET = {
    "child": "waits for {} to exit",
    "file lock": "waits for {}",
    "answer": "waits for an answer from {}",
    "files": "waits on {}",
}


def describe(condition: Condition) -> list[str]:
    """Return a list of one phrase, or an empty list if the rank works or waits for other ranks.

    The phrase, such as `waits on a queue`, goes into the rank's entry in a report.
    """
    wait = condition.wait
    if wait.kind is Awaited.NOTHING:
        return []
    if wait.target:
        text = _WITH_A_TARGET[wait.kind].format(shorten(wait.target, _TARGET_WIDTH))
    else:
        text = _WITHOUT_A_TARGET[wait.kind]
    if wait.holder:
        text += f", held by pid {wait.holder}"
    return [text]
