"""The output of ranks under --log-ranks and --show-ranks: to their files, and to the screen."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from os import geteuid
from subprocess import DEVNULL, Popen

from ..base import console, timings
from ..base.console import say
from ..base.folders import make_folder
from ..base.loop import Loop

_MOST_BACKLOG = 64_000_000  # Beyond it the ranks wait for the reader, as they would without us.
_MOST_LINE, _MOST_PROMPT, _TAIL = 1 << 20, 1000, 2000  # bytes


class Logs:
    """Of one attempt."""

    def __init__(self, loop: Loop, prefixes: bool, shown: Collection[int] | None):
        self.loop, self.folder, self.prefixes, self._shown = loop, "", prefixes, shown
        self.open_line: tuple[Output, bool] | None = None  # whose it is, and if it is a bar
        self._files: dict[int, int | None] = {}
        self._tails: dict[int, bytes] = {}
        self._revealed: set[int] = set()
        self._outputs: list[Output] = []

    def is_hidden(self, rank: int) -> bool:
        return self._shown is not None and rank not in self._shown and rank not in self._revealed

    def carries(self, rank: int) -> bool:
        """Any other rank writes straight to the screen."""
        return self.prefixes or self.is_hidden(rank)

    def take(self, rank: int, fd: int, pipe: int) -> None:
        """The pipe brings what the rank writes to that descriptor."""
        os.set_inheritable(pipe, False)
        self._outputs.append(
            Output(self, rank, console.stdout if fd == 1 else console.stderr, pipe)
        )
        if rank not in self._files:
            self._files[rank] = self._open(rank)

    def _open(self, rank: int) -> int | None:
        path = f"{self.folder}/rank{rank}.log"
        try:
            make_folder(self.folder)
            with suppress(FileExistsError):
                return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
            # In a shared folder, anybody may have left a link or a file under that name.
            fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK)
            found = os.fstat(fd)
            if stat.S_ISREG(found.st_mode) and (found.st_uid, found.st_nlink) == (geteuid(), 1):
                return fd
            os.close(fd)
            why = "it is no plain file of yours"
        except OSError as error:
            why = str(error.strerror)
        say(f"rank {rank}'s output is not kept in {path}: {why}")
        self._revealed.add(rank)
        return None

    def keep(self, rank: int, data: bytes) -> None:
        self._tails[rank] = (self._tails.get(rank, b"") + data[-_TAIL:])[-_TAIL:]
        try:
            while data and (file := self._files.get(rank)) is not None:
                data = data[os.write(file, data) :]
        except OSError as error:
            self._files[rank] = None
            self._revealed.add(rank)
            say(f"rank {rank}'s log is no longer written: {error.strerror}")

    def last_lines(self, rank: int) -> list[bytes]:
        """Of a rank that is hidden."""
        for output in self._outputs:
            if output.rank == rank:
                output.drain()
        return self._tails.get(rank, b"").splitlines(True)[-3:] if self.is_hidden(rank) else []

    def reveal(self, rank: int) -> None:
        """It is at a prompt, so it is shown from now on."""
        if self.is_hidden(rank):
            say(f"rank {rank} waits for input, so its output is shown from now on")
            console.stderr.write(b"".join(self.last_lines(rank)))
            self._revealed.add(rank)

    def close(self) -> None:
        while self._outputs:
            output = self._outputs.pop(0)
            output.close(self._files.get(output.rank))
        for file in filter(None, self._files.values()):
            os.close(file)
        self._files.clear()


class Output:
    """One rank's standard output or error."""

    def __init__(self, logs: Logs, rank: int, stream: console.Stream, pipe: int):
        self.logs, self.loop, self.rank, self.stream, self.fd = logs, logs.loop, rank, stream, pipe
        self._prefix = b"[rank %d] " % rank if logs.prefixes else b""
        self._held = b""  # the start of a line
        self._lines = 0  # It changes whenever one is complete.
        os.set_blocking(pipe, False)
        self.resume()

    def resume(self) -> None:
        if len(self.stream.backlog) > _MOST_BACKLOG:
            self.loop.forget(self.fd)
            self.loop.later(timings.LINE_COMPLETES, self.resume)
        elif self.fd >= 0:
            self.loop.watch(self.fd, self._read)

    def _read(self) -> bool:
        try:
            data = os.read(self.fd, _MOST_LINE) if self.fd >= 0 else b""
        except BlockingIOError:
            return False
        self.logs.keep(self.rank, data)
        text = b"" if self.logs.is_hidden(self.rank) else self._held + data
        cut = text.rfind(b"\n") + 1 if data and len(text) < _MOST_LINE else len(text)
        self._held = text[cut:]
        self._lines += cut > 0
        self._show(text[:cut])
        if 0 < len(self._held) < _MOST_PROMPT or b"\r" in self._held:
            self.loop.later(timings.LINE_COMPLETES, partial(self._show_held, self._lines))
        if not data or self.stream.has_lost_its_reader:  # Its next write fails, as under python.
            self._shut()
        elif len(self.stream.backlog) > _MOST_BACKLOG:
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

    def close(self, file: int | None) -> None:
        self.drain()
        self._show(self._held)
        if self.fd >= 0:  # The job has left a process behind, which a closed pipe would kill.
            os.set_blocking(self.fd, True)
            with suppress(OSError):
                Popen(
                    ["cat"],
                    stdin=self.fd,
                    stdout=file or DEVNULL,
                    stderr=DEVNULL,
                    start_new_session=True,
                )
        self._shut()

    def _shut(self) -> None:
        if self.fd >= 0:
            self.loop.forget(self.fd)
            os.close(self.fd)
        self._held = b""
        self.fd = -1
