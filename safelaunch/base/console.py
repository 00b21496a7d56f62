"""Output that never blocks supervision and never fails a job."""

from __future__ import annotations

import os
import select

_CHUNK = 4096  # PIPE_BUF: a pipe that polls as writable takes this much without blocking


class Stream:
    """A descriptor shared with the ranks, so it cannot be made non-blocking: we ask first."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.backlog = bytearray()

    def write(self, data: bytes) -> None:
        self.backlog += data
        self.flush()

    def flush(self, patience: float | None = 0) -> None:
        try:
            while self.backlog and select.select([], [self.fd], [], patience)[1]:
                whole_lines = self.backlog.rfind(b"\n", 0, _CHUNK) + 1
                del self.backlog[: os.write(self.fd, self.backlog[: whole_lines or _CHUNK])]
        except BlockingIOError:
            return
        except OSError:  # a closed pipe or a full disk
            self.backlog.clear()


stdout, stderr = Stream(1), Stream(2)


def printable(text: str) -> str:
    """Escape control characters, so that a job's text cannot drive the reader's terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(message: str) -> None:
    lines = [printable(line) for line in message.split("\n")]
    stderr.write(("safelaunch: " + "\n".join(lines) + "\n").encode())


def wants_colour(fd: int) -> bool:
    return os.isatty(fd) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def show(text: str) -> int:
    """The answer of a command that starts no job."""
    stdout.write(text.encode(errors="backslashreplace") + b"\n")
    return 0
