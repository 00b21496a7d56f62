"""Output that never blocks supervision and never fails a job."""

from __future__ import annotations

import os
import re
import select
import stat
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from . import redact

_CHUNK = 4096  # PIPE_BUF: a pipe that polls as writable takes this much without blocking


class Stream:
    """A descriptor shared with the ranks, so it cannot be made non-blocking: we ask first."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.backlog = bytearray()
        self.has_lost_its_reader = self.has_ranks_output = False
        self.write_error = ""  # why some output was lost, if not for want of a reader
        self._lock = threading.Lock()  # Threads speak too.

    def write(self, data: bytes) -> None:
        with self._lock:
            self.backlog += data
        self.flush()

    def flush(self, patience: float | None = 0) -> None:
        try:
            with self._lock:
                while self.backlog and select.select([], [self.fd], [], patience)[1]:
                    most = len(self.backlog) if stat.S_ISREG(os.fstat(self.fd).st_mode) else _CHUNK
                    whole_lines = self.backlog.rfind(b"\n", 0, most) + 1
                    del self.backlog[: os.write(self.fd, self.backlog[: whole_lines or most])]
        except BlockingIOError:
            return
        except OSError as error:  # The pipe is closed, or the disk is full.
            self.has_lost_its_reader = isinstance(error, BrokenPipeError)
            if not self.has_lost_its_reader:
                self.write_error = str(error.strerror)
            self.backlog.clear()


stdout = Stream(1)
stderr = Stream(2)
on_message: Callable[[str], None] | None = None  # Under --debug, it logs what `say` prints.


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


@lru_cache(maxsize=4096)  # Thousands of ranks share a stack.
def safe(line: str) -> str:
    """With no secret, and no control character by which a job could drive the reader's terminal."""
    line = redact.text(without_colours(line))
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def safe_lines(text: str) -> str:
    return "\n".join(map(safe, text.split("\n")))


def safe_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {safe(key): safe_json(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(safe_json, value))
    return safe(value) if isinstance(value, str) else value


def say(message: str) -> None:
    stderr.write(f"safelaunch: {safe_lines(message)}\n".encode())
    if on_message:
        on_message(message)


def wants_colour(fd: int) -> bool:
    return os.isatty(fd) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def show(text: str) -> int:
    """The answer of a command that starts no job."""
    stdout.write(text.encode(errors="backslashreplace") + b"\n")
    return 0
