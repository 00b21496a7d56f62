"""Write to standard output and standard error without blocking, and make text safe to show.

A slow reader must not stop the supervisor from watching the ranks, and a closed pipe or a full disk
must not raise an error in it. So output that cannot be written at once is kept in a backlog, which
the event loop flushes later.
"""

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

_PIPE_BUF = 4096  # A pipe that polls as writable takes this many bytes without blocking.


class Stream:
    """Standard output or standard error, with a backlog of what is not yet written.

    The descriptor is shared with the ranks, so it cannot be made non-blocking. Instead, `select` is
    called before each write.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.backlog = bytearray()
        self.has_lost_its_reader = False  # A write failed with a broken pipe.
        self.has_ranks_output = False  # The ranks' output has been relayed through this stream.
        self.write_error = ""  # why some output was lost, for any reason but a broken pipe
        self._lock = threading.Lock()  # Background threads write too.

    def write(self, data: bytes) -> None:
        """Add the data to the backlog, and write as much as can be written at once."""
        with self._lock:
            self.backlog += data
        self.flush()

    def flush(self, patience: float | None = 0) -> None:
        """Write out the backlog. If a write fails, discard the backlog and record why.

        `patience` is how many seconds to wait each time that the descriptor is not writable. None
        means no limit.
        """
        try:
            with self._lock:
                while self.backlog and select.select([], [self.fd], [], patience)[1]:
                    self._write_chunk()
        except BlockingIOError:
            return
        except OSError as error:  # The pipe is closed, or the disk is full.
            self.has_lost_its_reader = isinstance(error, BrokenPipeError)
            if not self.has_lost_its_reader:
                self.write_error = str(error.strerror)
            self.backlog.clear()

    def _write_chunk(self) -> None:
        """Write as much of the backlog as will not block, ending at a newline if there is one."""
        is_regular_file = stat.S_ISREG(os.fstat(self.fd).st_mode)
        most_bytes = len(self.backlog) if is_regular_file else _PIPE_BUF
        end_of_last_line = self.backlog.rfind(b"\n", 0, most_bytes) + 1
        written = os.write(self.fd, self.backlog[: end_of_last_line or most_bytes])
        del self.backlog[:written]


stdout = Stream(1)
stderr = Stream(2)
on_message: Callable[[str], None] | None = None  # Under --debug, this logs what `say` prints.


def without_colours(text: str) -> str:
    """Return the text without its ANSI colour codes."""
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


@lru_cache(maxsize=4096)  # Thousands of ranks may have the same lines in their stacks.
def safe(line: str) -> str:
    """Return the line with secrets hidden, colours removed and control characters escaped.

    A control character in text from the job could otherwise drive the reader's terminal.
    """
    line = redact.text(without_colours(line))
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def safe_lines(text: str) -> str:
    """Apply `safe` to each line of the text, keeping the newlines."""
    return "\n".join(map(safe, text.split("\n")))


def safe_json(value: Any) -> Any:
    """Apply `safe` to every key and string in a value that is to be written as JSON."""
    if isinstance(value, dict):
        return {safe(key): safe_json(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(safe_json, value))
    return safe(value) if isinstance(value, str) else value


def say(message: str) -> None:
    """Print a message for the user on standard error, after the prefix `safelaunch: `."""
    stderr.write(f"safelaunch: {safe_lines(message)}\n".encode())
    if on_message:
        on_message(message)


def wants_colour(fd: int) -> bool:
    """Return whether the descriptor is a terminal, and the user has not turned colour off."""
    return os.isatty(fd) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def show(text: str) -> int:
    """Print the result of a command that starts no job, and return 0 as its exit code."""
    stdout.write(text.encode(errors="backslashreplace") + b"\n")
    return 0
