"""--log-ranks, and a terminal's input for a launcher that may not read it itself."""

from __future__ import annotations

import os
import re
from contextlib import ExitStack

from ..base import console, timings
from ..base.loop import Loop

_MOST_BACKLOG = 64_000_000  # Beyond it the ranks wait for the reader, as they would without us.


class Output:
    """One rank's standard output or error."""

    _mid_line: dict[int, Output] = {}  # noqa: RUF012 - who left each stream in the middle of a line

    def __init__(self, loop: Loop, rank: int, stream: console.Stream, log: int | None) -> None:
        self.loop, self.stream, self.log = loop, stream, log
        self.prefix = b"[rank %d] " % rank
        self.fd, self.write_end = os.pipe()
        os.set_blocking(self.fd, False)
        self._held, self._held_since = b"", 0.0
        self._paused = self._closed = False
        loop.watch(self.fd, self.read)

    def read(self) -> bool:
        try:
            data = b"" if self._closed else os.read(self.fd, 1 << 16)
        except BlockingIOError:
            return False
        self._keep(data)
        text = self._held + data
        cut = text.rfind(b"\n") + 1 if data and len(text) < 1 << 20 else len(text)
        if cut or not self._held:
            self._held_since = self.loop.now()
        self._held = text[cut:]
        self._show(text[:cut])
        self._closed, self._paused = not data, len(self.stream.backlog) > _MOST_BACKLOG
        if self.stream.has_lost_its_reader:  # The rank's next write must fail, as under python.
            self._shut()
        elif self._closed or self._paused:
            self.loop.forget(self.fd)
        if self._held or self._paused:
            self.loop.later(timings.LINE_COMPLETES, self._tend)
        return bool(data)

    def _tend(self) -> None:
        if self._held and self.loop.now() - self._held_since >= timings.LINE_COMPLETES:
            self._show(self._held)
            self._held = b""
        if self._paused and not self._closed and len(self.stream.backlog) < _MOST_BACKLOG:
            self._paused = False
            self.loop.watch(self.fd, self.read)
        if self._held or (self._paused and not self._closed):
            self.loop.later(timings.LINE_COMPLETES / 2, self._tend)

    def _keep(self, data: bytes) -> None:
        try:
            while data and self.log is not None:
                data = data[os.write(self.log, data) :]
        except OSError as error:
            self.log = None
            console.say(f"a rank's log file is no longer written: {error.strerror}")

    def _show(self, text: bytes) -> None:
        if not text:
            return
        last = self._mid_line.pop(self.stream.fd, None)
        start = b"" if last is self else (b"\n" if last else b"") + self.prefix
        # After a carriage return too, or a progress bar would overwrite its prefix.
        self.stream.write(start + re.sub(rb"(\n|\r(?!\n))(?!\Z)", rb"\1" + self.prefix, text))
        if not text.endswith(b"\n"):
            self._mid_line[self.stream.fd] = self

    def close(self) -> None:
        for _ in range(1000):
            if not self.read():
                break
        self._show(self._held)
        self._shut()

    def _shut(self) -> None:
        if self.fd >= 0:
            self.loop.forget(self.fd)
            os.close(self.fd)
        self._held, self._closed, self.fd = b"", True, -1


def open_log(rank: int, folder: str) -> int | None:
    try:
        os.makedirs(folder, exist_ok=True)
        return os.open(f"{folder}/rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError as error:
        console.say(f"rank {rank}'s log cannot be kept in {folder}: {error.strerror}")
        return None


def pump_terminal(loop: Loop, held: ExitStack) -> int:
    """A pipe that brings what is typed. Outside the foreground, a reader would be stopped."""
    read_end, write_end = os.pipe()
    onward, pipe = console.Stream(write_end), held.enter_context(open(write_end, "wb"))

    def listen() -> None:
        if not pipe.closed:
            loop.watch(0, copy)

    def copy() -> None:
        try:
            if os.tcgetpgrp(0) != os.getpgrp():
                loop.forget(0)
                return loop.later(timings.TICK, listen)
            data = os.read(0, 4096)
        except OSError:
            data = b""
        onward.write(data)
        if not data:
            loop.forget(0)
            pipe.close()

    held.callback(loop.forget, 0)
    listen()
    return read_end
