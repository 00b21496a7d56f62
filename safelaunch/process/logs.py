"""Carry the ranks' output under --log-ranks and --show-ranks, to their log files and the screen.

Normally a rank writes straight to the screen. With these options, the supervisor (the safelaunch
process that watches the ranks) reads a rank's output from pipes instead, and writes it to
rankN.log. It also copies the output to the screen, unless the rank is "hidden", which means that
--show-ranks leaves it out. With --log-ranks, each line on the screen gets a `[rank N]` prefix.

A "bar" is a progress bar: an unfinished line that redraws itself with carriage returns.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from functools import partial

from ..base import console, timings
from ..base.console import say
from ..base.loop import Loop
from .log_files import LogFiles

# With more unwritten output than this, we stop reading. The ranks then block until the screen or
# the disk catches up, as they would without safelaunch.
_MAX_BACKLOG_BYTES = 64_000_000
_MAX_LINE_BYTES = 1 << 20  # A longer line is shown in pieces.
_MAX_PROMPT_BYTES = 1000  # An unfinished line that is shorter than this may be a prompt.
# How much of the end of each rank's output is kept for a report. It must be enough to include the
# message of a C++ exception, which comes before a long native stack.
_TAIL_BYTES = 16_000
# The limits on what `last_lines` returns.
_LAST_LINES = 3
_LAST_LINES_BYTES = 2000
_MAX_READS_TO_DRAIN = 1000  # A rank that keeps writing must not keep `drain` going for ever.

_ERASE_LINE = b"\r\x1b[K"
_CLOSED = -1  # in place of a descriptor


class Logs:
    """The output that the supervisor reads from the ranks, for one attempt (one start of them)."""

    def __init__(self, loop: Loop, prefixes: bool, shown: Collection[int] | None) -> None:
        """`prefixes` is --log-ranks. `shown` is the ranks in --show-ranks, or None to show all."""
        self.loop = loop
        self.prefixes = prefixes
        self.files = LogFiles()
        # The stream that has left the screen's last line unfinished, or None if it is finished.
        self.open_line_owner: RankStream | None = None
        self.is_open_line_a_bar = False
        self._shown = shown
        self._tails: dict[int, bytes] = {}  # the end of each rank's output
        self._revealed: set[int] = set()  # the ranks that were hidden until they reached a prompt
        self._streams: list[RankStream] = []

    def is_hidden(self, rank: int) -> bool:
        """Return whether a rank's output is kept off the screen.

        A rank whose log file cannot be written is never hidden, or its output would be lost.
        """
        if rank in self._revealed or rank in self.files.failed:
            return False
        return self._shown is not None and rank not in self._shown

    def is_piped(self, rank: int) -> bool:
        """Return whether we read a rank's output. Any other rank writes straight to the screen."""
        return self.prefixes or self.is_hidden(rank)

    def take(self, rank: int, fd: int, pipe: int) -> None:
        """Start reading a pipe that brings what the rank writes to descriptor `fd`."""
        os.set_inheritable(pipe, False)
        screen = console.stdout if fd == 1 else console.stderr
        self.files.open(rank)
        self._streams.append(RankStream(self, rank, screen, pipe))

    def keep(self, rank: int, data: bytes, fallback: console.Stream | None) -> None:
        """Add output to a rank's tail and its log file, or to `fallback` if the file fails."""
        tail = self._tails.get(rank, b"") + data[-_TAIL_BYTES:]
        self._tails[rank] = tail[-_TAIL_BYTES:]
        if data:
            self.files.write(rank, data, fallback)

    def tail_of(self, rank: int) -> bytes:
        """Return the end of a rank's output, or nothing if we do not read its output."""
        for stream in self._streams:
            if stream.rank == rank:
                stream.drain()
        return self._tails.get(rank, b"")

    def last_lines(self, rank: int) -> list[bytes]:
        """Return a hidden rank's last lines. For any other rank, return none: they were shown."""
        tail = self.tail_of(rank)[-_LAST_LINES_BYTES:]
        if not self.is_hidden(rank):
            return []
        return tail.splitlines(keepends=True)[-_LAST_LINES:]

    def reveal(self, rank: int) -> None:
        """Show a hidden rank's last lines and all its further output, because it is at a prompt."""
        if self.is_hidden(rank):
            say(f"rank {rank} waits for input, so its output is shown from now on")
            console.stderr.write(b"".join(self.last_lines(rank)))
            self._revealed.add(rank)

    def close(self) -> None:
        """Pass on the output that is still in the pipes, and close the pipes and the log files."""
        while self._streams:
            self._streams.pop(0).close()
        self.files.close()


class RankStream:
    """Reads one rank's standard output or error from a pipe.

    It shows whole lines, so that those of different ranks do not mix. An unfinished line is held
    back, but only briefly if it may be a prompt or a bar.
    """

    def __init__(self, logs: Logs, rank: int, screen: console.Stream, pipe: int) -> None:
        self.rank = rank
        self.screen = screen  # the supervisor's own standard output or error
        self._logs = logs
        self._loop = logs.loop
        self._pipe = pipe
        self._prefix = b"[rank %d] " % rank if logs.prefixes else b""
        self._unfinished_line = b""  # which has been read, but not shown yet
        # This changes whenever a line is finished, so that a timer can see whether its line was.
        self._line_serial = 0
        os.set_blocking(pipe, False)
        self._pause_or_resume()

    @property
    def _is_open(self) -> bool:
        return self._pipe != _CLOSED

    @property
    def _is_backlog_full(self) -> bool:
        """Whether too much output is waiting to be written, to the screen or to the log files."""
        return max(len(self.screen.backlog), self._logs.files.backlog) > _MAX_BACKLOG_BYTES

    def _pause_or_resume(self) -> None:
        """Watch the pipe, or, while the backlog is full, stop watching it and check again later."""
        if not self._is_open:
            return
        if self._is_backlog_full:
            self._loop.forget(self._pipe)
            self._loop.later(timings.LINE_COMPLETES, self._pause_or_resume)
        else:
            self._loop.watch(self._pipe, self._read)

    def _read(self) -> bool:
        """Read from the pipe once, and log and show the data. Return whether there was any."""
        try:
            data = os.read(self._pipe, _MAX_LINE_BYTES) if self._is_open else b""
        except BlockingIOError:
            return False
        is_hidden = self._logs.is_hidden(self.rank)
        self._logs.keep(self.rank, data, fallback=self.screen if is_hidden else None)
        text = b"" if is_hidden else self._unfinished_line + data
        self._show_finished_lines(text, is_at_end=not data)
        # If the reader of our own output has gone, close the pipe too. The rank's next write then
        # fails, as it would under plain `python`.
        if not data or self.screen.has_lost_its_reader:
            self._close_pipe()
        elif self._is_backlog_full:
            self._pause_or_resume()
        return bool(data)

    def _show_finished_lines(self, text: bytes, is_at_end: bool) -> None:
        """Show the whole lines in the text, and hold back the rest, unless no more will come."""
        if is_at_end or len(text) >= _MAX_LINE_BYTES:
            cut = len(text)
        else:
            cut = text.rfind(b"\n") + 1
        finished, rest = text[:cut], text[cut:]
        self._unfinished_line = rest
        if finished:
            self._line_serial += 1
            self._show(finished)
        may_be_a_prompt = 0 < len(rest) < _MAX_PROMPT_BYTES
        if may_be_a_prompt or b"\r" in rest:
            show_later = partial(self._show_unfinished_line, self._line_serial)
            self._loop.later(timings.LINE_COMPLETES, show_later)

    def _show_unfinished_line(self, line_serial: int) -> None:
        """Show a prompt or a bar that was held back, unless its line has been finished since."""
        self._read()
        if line_serial == self._line_serial:
            self._show(self._unfinished_line)
            self._unfinished_line = b""

    def _show(self, text: bytes) -> None:
        """Write text to the screen with this rank's prefix, and record how its last line ends."""
        if not text:
            return
        logs = self._logs
        owner = logs.open_line_owner
        last_line = text[text.rfind(b"\n") + 1 :]
        ends_in_a_bar = b"\r" in last_line
        if owner is self:  # The text continues our own line, which has its prefix already.
            self.screen.write(self._with_inner_prefixes(text))
            if logs.is_open_line_a_bar and b"\n" not in text:
                ends_in_a_bar = True
        else:
            if owner:
                owner._end_open_line(is_followed_by_a_bar=ends_in_a_bar)
            text = text.removeprefix(b"\r")
            self.screen.write(self._prefix + self._with_inner_prefixes(text))
        self.screen.has_ranks_output = True
        if text.endswith(b"\n"):
            logs.open_line_owner = None
            logs.is_open_line_a_bar = False
        else:
            logs.open_line_owner = self
            logs.is_open_line_a_bar = ends_in_a_bar

    def _end_open_line(self, is_followed_by_a_bar: bool) -> None:
        """End this stream's unfinished line on the screen, because another stream will write.

        The bars of all ranks share one line. On a terminal, any other text replaces a bar too.
        """
        is_a_bar = self._logs.is_open_line_a_bar
        if is_a_bar and os.isatty(self.screen.fd):
            self.screen.write(_ERASE_LINE)
        elif is_a_bar and is_followed_by_a_bar:
            self.screen.write(b"\r")
        else:
            self.screen.write(b"\n")

    def _with_inner_prefixes(self, text: bytes) -> bytes:
        """Return the text with this rank's prefix at each place where a line starts inside it."""
        # A newline at the very end gets no prefix, since the next line may be another rank's.
        text = text[:-1].replace(b"\n", b"\n" + self._prefix) + text[-1:]
        # A bar returns to the start of its line, where it would overwrite the prefix.
        return re.sub(b"\r(?!\n)", b"\r" + self._prefix, text)

    def drain(self) -> None:
        """Read what is in the pipe now, without waiting for more."""
        for _ in range(_MAX_READS_TO_DRAIN):
            if not self._read():
                break

    def close(self) -> None:
        """Pass on the remaining output, and stop reading.

        If some process still has the pipe open for writing, its further output goes to the log.
        """
        self.drain()
        self._show(self._unfinished_line)
        if self._is_open:
            os.set_blocking(self._pipe, True)
            self._logs.files.keep_copying(self.rank, os.dup(self._pipe))
        self._close_pipe()

    def _close_pipe(self) -> None:
        if self._is_open:
            self._loop.forget(self._pipe)
            os.close(self._pipe)
        self._unfinished_line = b""
        self._pipe = _CLOSED
