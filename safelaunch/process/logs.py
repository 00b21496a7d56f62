"""The output of ranks under --log-ranks and --show-ranks: to their files, and to the screen."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from functools import partial

from ..base import console, timings
from ..base.console import say
from ..base.loop import Loop
from .log_files import LogFiles

# These are in bytes. Beyond the backlog, the ranks wait for the reader, as they would without us.
_MOST_BACKLOG = 64_000_000
_MOST_LINE = 1 << 20
_MOST_PROMPT = 1000
_TAIL = 16_000  # The message of a C++ exception comes before a long native stack.
_LAST_LINES = 2000


class Logs:
    """The output that the supervisor takes from the ranks, for one attempt."""

    def __init__(self, loop: Loop, prefixes: bool, shown: Collection[int] | None) -> None:
        self.loop = loop
        self.prefixes = prefixes
        self.files = LogFiles()
        self.open_line: tuple[RankStream, bool] | None = None  # whose it is, and if it is a bar
        self._shown = shown
        self._tails: dict[int, bytes] = {}
        self._revealed: set[int] = set()
        self._outputs: list[RankStream] = []

    def is_hidden(self, rank: int) -> bool:
        if rank in self._revealed or rank in self.files.failed:
            return False
        return self._shown is not None and rank not in self._shown

    def carries(self, rank: int) -> bool:
        """Return whether we take a rank's output. Any other rank writes straight to the screen."""
        return self.prefixes or self.is_hidden(rank)

    def take(self, rank: int, fd: int, pipe: int) -> None:
        """Start reading a pipe that brings what the rank writes to descriptor `fd`."""
        os.set_inheritable(pipe, False)
        stream = console.stdout if fd == 1 else console.stderr
        self.files.open(rank)
        self._outputs.append(RankStream(self, rank, stream, pipe))

    def keep(self, rank: int, data: bytes, fallback: console.Stream | None) -> None:
        self._tails[rank] = (self._tails.get(rank, b"") + data[-_TAIL:])[-_TAIL:]
        if data:
            self.files.write(rank, data, fallback)

    def tail_of(self, rank: int) -> bytes:
        """Return the end of a rank's output, or nothing if we do not take its output."""
        for output in self._outputs:
            if output.rank == rank:
                output.drain()
        return self._tails.get(rank, b"")

    def last_lines(self, rank: int) -> list[bytes]:
        """Return a rank's last lines, unless they were on the screen."""
        tail = self.tail_of(rank)[-_LAST_LINES:]
        return tail.splitlines(True)[-3:] if self.is_hidden(rank) else []

    def reveal(self, rank: int) -> None:
        """Show a rank's output from now on, because it is at a prompt."""
        if self.is_hidden(rank):
            say(f"rank {rank} waits for input, so its output is shown from now on")
            console.stderr.write(b"".join(self.last_lines(rank)))
            self._revealed.add(rank)

    def close(self) -> None:
        while self._outputs:
            self._outputs.pop(0).close()
        self.files.close()


class RankStream:
    """One rank's standard output or error."""

    def __init__(self, logs: Logs, rank: int, stream: console.Stream, pipe: int) -> None:
        self.logs, self.loop, self.rank, self.stream, self.fd = logs, logs.loop, rank, stream, pipe
        self._prefix = b"[rank %d] " % rank if logs.prefixes else b""
        self._held = b""  # the start of a line
        self._lines = 0  # It changes whenever one is complete.
        os.set_blocking(pipe, False)
        self.resume()

    @property
    def _is_behind(self) -> bool:
        return max(len(self.stream.backlog), self.logs.files.backlog) > _MOST_BACKLOG

    def resume(self) -> None:
        if self._is_behind and self.fd >= 0:
            self.loop.forget(self.fd)
            self.loop.later(timings.LINE_COMPLETES, self.resume)
        elif self.fd >= 0:
            self.loop.watch(self.fd, self._read)

    def _read(self) -> bool:
        try:
            data = os.read(self.fd, _MOST_LINE) if self.fd >= 0 else b""
        except BlockingIOError:
            return False
        is_hidden = self.logs.is_hidden(self.rank)
        self.logs.keep(self.rank, data, fallback=self.stream if is_hidden else None)
        text = b"" if is_hidden else self._held + data
        cut = text.rfind(b"\n") + 1 if data and len(text) < _MOST_LINE else len(text)
        self._held = text[cut:]
        self._lines += cut > 0
        self._show(text[:cut])
        if 0 < len(self._held) < _MOST_PROMPT or b"\r" in self._held:
            self.loop.later(timings.LINE_COMPLETES, partial(self._show_held, self._lines))
        if not data or self.stream.has_lost_its_reader:  # Its next write fails, as under python.
            self._shut()
        elif self._is_behind:
            self.resume()
        return bool(data)

    def _show_held(self, lines: int) -> None:
        """A prompt or a progress bar, unless its line has been completed meanwhile."""
        self._read()
        if lines == self._lines:
            self._show(self._held)
            self._held = b""

    def _show(self, text: bytes) -> None:
        if not text:
            return
        last, was_a_bar = self.logs.open_line or (None, False)
        is_a_bar = b"\r" in text[text.rfind(b"\n") + 1 :]
        if last and last is not self:
            # The ranks' bars share one line, which any other text takes over.
            erase = b"\r\x1b[K" if (is_a_terminal := os.isatty(last.stream.fd)) else b"\r"
            last.stream.write(erase if was_a_bar and (is_a_bar or is_a_terminal) else b"\n")
        start = b"" if last is self else self._prefix
        text = text if last is self else text.removeprefix(b"\r")
        body = text[:-1].replace(b"\n", b"\n" + self._prefix) + text[-1:]
        # A bar would overwrite its prefix.
        self.stream.write(start + re.sub(b"\r(?!\n)", b"\r" + self._prefix, body))
        self.stream.has_ranks_output = True
        is_a_bar |= last is self and was_a_bar and b"\n" not in text
        self.logs.open_line = None if text.endswith(b"\n") else (self, is_a_bar)

    def drain(self) -> None:
        for _ in range(1000):
            if not self._read():
                break

    def close(self) -> None:
        self.drain()
        self._show(self._held)
        if self.fd >= 0:
            os.set_blocking(self.fd, True)
            self.logs.files.keep_copying(self.rank, os.dup(self.fd))
        self._shut()

    def _shut(self) -> None:
        if self.fd >= 0:
            self.loop.forget(self.fd)
            os.close(self.fd)
        self._held = b""
        self.fd = -1
