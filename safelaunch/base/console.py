"""Output that never blocks supervision and never fails a job."""

from __future__ import annotations

import os
import re
import select
import threading
import traceback
from collections.abc import Sequence

_CHUNK = 4096  # PIPE_BUF: a pipe that polls as writable takes this much without blocking
_LOGIN = r"[^/\s]*@"  # before a host's name


class Stream:
    """A descriptor shared with the ranks, so it cannot be made non-blocking: we ask first."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.backlog = bytearray()
        self.has_lost_its_reader = False
        self._lock = threading.Lock()  # Threads speak too.

    def write(self, data: bytes) -> None:
        with self._lock:
            self.backlog += data
        self.flush()

    def flush(self, patience: float | None = 0) -> None:
        try:
            with self._lock:
                while self.backlog and select.select([], [self.fd], [], patience)[1]:
                    whole_lines = self.backlog.rfind(b"\n", 0, _CHUNK) + 1
                    del self.backlog[: os.write(self.fd, self.backlog[: whole_lines or _CHUNK])]
        except BlockingIOError:
            return
        except OSError as error:  # The pipe is closed, or the disk is full.
            self.has_lost_its_reader = isinstance(error, BrokenPipeError)
            self.backlog.clear()


stdout, stderr = Stream(1), Stream(2)


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


def printable(text: str) -> str:
    """Escape control characters, so that a job's text cannot drive the reader's terminal."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() else ascii(char)[1:-1] for char in without_colours(text)
    )


def say(message: str) -> None:
    lines = [printable(line) for line in message.split("\n")]
    stderr.write(("safelaunch: " + "\n".join(lines) + "\n").encode())


def report_internal_error(error: Exception, consequence: str) -> None:
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{os.path.basename(place.filename)}:{place.lineno}"
    say(f"internal error ({type(error).__name__}: {error}, at {where}); {consequence}")


def wants_colour(fd: int) -> bool:
    return os.isatty(fd) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def show(text: str) -> int:
    """The answer of a command that starts no job."""
    stdout.write(text.encode(errors="backslashreplace") + b"\n")
    return 0


def redact(name: str, value: str) -> str:
    """A variable's value, without what must not be pasted into a bug report."""
    if re.search(
        r"(?i)notify|webhook|token(?!izer)|secret|passw|credential|(^|[-_.])(api)?(key|auth)([-_.]|$)",
        name,
    ):
        return "(hidden)"
    may_hold_a_login = "proxy" in name.lower() or "://" in value
    return re.sub(_LOGIN, "(hidden)@", value) if may_hold_a_login else value


def redact_code(line: str) -> str:
    """A line of a script, without the text that it gives to a secret's name or puts in a URL."""

    def hide(found: re.Match[str]) -> str:
        lead, name, quote, text = found.group("lead", "name", "quote", "text")
        return f"{lead}{quote}{text and redact(name, text)}{quote}"

    given = (
        r"""(?P<lead>\b(?P<name>\w+)['"]?]?\s*[=:]\s*\w?)(?P<quote>['"])(?P<text>.*?)(?P=quote)"""
    )
    return re.sub(f"(?<=://){_LOGIN}", "(hidden)@", re.sub(given, hide, line))


def redact_words(words: Sequence[str]) -> list[str]:
    """A command's, whether a value follows its name after `=` or as the next word."""
    shown = []
    for before, word in zip(["", *words], words):
        name, equals, value = word.partition("=")
        if before.startswith("-") and "=" not in before and not word.startswith("-"):
            shown.append(redact(before, word) if not word.isdecimal() else word)
        else:
            shown.append(name + equals + redact(name, value) if equals else redact("", word))
    return shown


def redact_name(name: str) -> str:
    """A thread's, which a script may have made from a URL or a command."""
    return " ".join(redact_words(name.split(" ")))
