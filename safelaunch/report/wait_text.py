"""A wait, in words."""

from ..base.words import shorten
from ..model import Awaited, Condition

# By the value of an Awaited.
_WORDS = {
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
_WITH_A_TARGET = {
    "child": "waits for {} to exit",
    "file lock": "waits for {}",
    "answer": "waits for an answer from {}",
    "files": "waits on {}",
}


def of(condition: Condition) -> list[str]:
    """One sentence, or none for a rank that works or waits for its peers."""
    kind, target, holder = condition.wait
    if kind is Awaited.NOTHING:
        return []
    text = (_WITH_A_TARGET if target else _WORDS)[kind].format(shorten(target, 100))
    return [f"{text}, held by pid {holder}" if holder else text]
