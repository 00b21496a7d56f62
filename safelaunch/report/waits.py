"""A wait, in words."""

from ..base import words
from ..model import Awaited, Condition

# Without a target, and with one.
_WORDS = {
    Awaited.LOADER: ("waits for its DataLoader", ""),
    Awaited.THREAD: ("waits for a thread", ""),
    Awaited.QUEUE: ("waits on a queue", ""),
    Awaited.RESULT: ("waits for a task's result", ""),
    Awaited.EVENT: ("waits for an event", ""),
    Awaited.LOCK: ("waits for a lock, or inside native code", ""),
    Awaited.CHILD: ("waits for a child process", "waits for {} to exit"),
    Awaited.PROCESS: ("waits for another process", ""),
    Awaited.FILE_LOCK: ("waits for a file lock", "waits for {}"),
    Awaited.ANSWER: ("waits for an answer on a socket", "waits for an answer from {}"),
    Awaited.CALLER: ("waits for a connection", ""),
    Awaited.INPUT: ("waits for input", ""),
    Awaited.PROMPT: ("waits at a prompt", ""),
    Awaited.READER: ("waits for the reader of its output", ""),
    Awaited.FILES: ("waits for a file system or a driver", "waits on {}"),
    Awaited.SYNC: ("waits for its files to be written out", ""),
    Awaited.SLEEP: ("sleeps", ""),
    Awaited.SIGNAL: ("waits for a signal", ""),
    Awaited.POLL: ("waits on sockets or pipes", ""),
    Awaited.UNKNOWN: ("waits for something that the kernel does not show", ""),
}


def of(condition: Condition) -> list[str]:
    """One sentence, or none for a rank that works or waits for its peers."""
    wait = condition.wait
    if wait.kind is Awaited.NOTHING:
        return []
    plain, aimed = _WORDS[wait.kind]
    text = aimed.format(words.shorten(wait.target, 100)) if aimed and wait.target else plain
    return [f"{text}, held by pid {wait.holder}" if wait.holder else text]
