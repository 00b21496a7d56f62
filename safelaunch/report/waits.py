"""A wait, in words."""

from ..base import words
from ..model import Awaited, Condition, Wait

# Without a target, and with one.
_WORDS = {
    Awaited.NOTHING: ("runs", ""),
    Awaited.PEERS: ("waits for other ranks", ""),
    Awaited.STORE: ("waits to connect to a store", ""),
    Awaited.LOADER: ("waits for its DataLoader", ""),
    Awaited.THREAD: ("waits for a thread", "waits for {}"),
    Awaited.QUEUE: ("waits on a queue", ""),
    Awaited.RESULT: ("waits for a task's result", ""),
    Awaited.EVENT: ("waits for an event", ""),
    Awaited.LOCK: ("waits for a lock", ""),
    Awaited.NATIVE: ("waits inside native code", ""),
    Awaited.CHILD: ("waits for a child process", "waits for {} to exit"),
    Awaited.PIPE: ("waits on a pipe", "waits on a pipe, for {}"),
    Awaited.FILE_LOCK: ("waits for a file lock", "waits for {}"),
    Awaited.ANSWER: ("waits for an answer", "waits for an answer from {}"),
    Awaited.CALLER: ("waits for a connection or a datagram", ""),
    Awaited.INPUT: ("waits for input", ""),
    Awaited.PROMPT: ("waits at a prompt", ""),
    Awaited.READER: ("waits for the reader of its output", ""),
    Awaited.FILES: ("waits for a file system or a driver", "waits on {}"),
    Awaited.SYNC: ("waits for its files to be written out", ""),
    Awaited.SLEEP: ("sleeps", ""),
    Awaited.SIGNAL: ("waits for a signal", ""),
    Awaited.POLL: ("waits in an event loop", ""),
    Awaited.UNKNOWN: ("waits for something that the kernel does not show", ""),
}


def of(condition: Condition) -> list[str]:
    """The rank's own wait first. One for its peers is left out, since its call says more."""
    return [_one(wait) for wait in condition.waits if wait.kind is not Awaited.PEERS]


def _one(wait: Wait) -> str:
    plain, aimed = _WORDS[wait.kind]
    text = aimed.format(words.shorten(wait.target, 100)) if aimed and wait.target else plain
    holder = f", held by pid {wait.holder}" if wait.holder else ""
    return f"{wait.who} {text}{holder}".strip()
