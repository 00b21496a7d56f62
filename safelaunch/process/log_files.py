"""The ranks' log files, rankN.log. A thread writes them, since their mount may hang."""

from __future__ import annotations

import os
import subprocess
from contextlib import suppress
from functools import partial

from ..base import console, timings
from ..base.blocking import Worker
from ..base.console import say
from ..base.folders import open_to_append
from ..base.loop import Loop


class LogFiles:
    """The log files of one attempt. The public methods only queue work, and never block."""

    def __init__(self) -> None:
        self.folder = ""
        self.failed: set[int] = set()  # the ranks whose file cannot be written
        self._files: dict[int, int] = {}
        self._worker = Worker()
        self._bytes_queued = 0  # Only the loop adds to this, and only the thread to the next.
        self._bytes_written = 0

    @property
    def backlog(self) -> int:
        return self._bytes_queued - self._bytes_written

    def open(self, rank: int) -> None:
        self._worker.submit(partial(self._open, rank))

    def write(self, rank: int, data: bytes, fallback: console.Stream | None) -> None:
        """Append to a rank's file. If that fails, the data goes to `fallback`, if there is one."""
        self._bytes_queued += len(data)
        self._worker.submit(partial(self._write, rank, data, fallback))

    def keep_copying(self, rank: int, pipe: int) -> None:
        """Have a process copy from the pipe to the rank's file after we exit. This closes `pipe`.

        The job has left a process behind that still writes there, and a closed pipe would kill it.
        """
        self._worker.submit(partial(self._keep_copying, rank, pipe))

    def close(self) -> None:
        if self._worker.calls_left or self._files:
            self._worker.submit(self._close)
        self._worker.close()

    async def flush(self, loop: Loop, is_stopping: bool) -> None:
        """Wait for the thread to finish, for as long as it makes progress."""
        patience = timings.FILE_ANSWERS if is_stopping else timings.REPORT_WRITTEN
        while calls_left := self._worker.calls_left:
            if not await loop.poll(partial(self._has_fewer_calls_than, calls_left), patience):
                say(f"{self.folder} does not answer, so the ranks' logs may lack their ends")
                self._worker = Worker()
                return

    def _has_fewer_calls_than(self, count: int) -> bool:
        return self._worker.calls_left < count

    def _open(self, rank: int) -> None:
        if rank in self._files or rank in self.failed:
            return
        path = f"{self.folder}/rank{rank}.log"
        try:
            self._files[rank] = open_to_append(path)
        except OSError as error:
            self.failed.add(rank)
            say(f"rank {rank}'s output is not kept in {path}: {error.strerror}")

    def _write(self, rank: int, data: bytes, fallback: console.Stream | None) -> None:
        size = len(data)
        try:
            while data and rank in self._files and rank not in self.failed:
                data = data[os.write(self._files[rank], data) :]
        except OSError as error:
            self.failed.add(rank)
            say(f"rank {rank}'s log is no longer written: {error.strerror}")
        if data and fallback:
            fallback.write(data)
        self._bytes_written += size

    def _keep_copying(self, rank: int, pipe: int) -> None:
        file = self._files.get(rank, subprocess.DEVNULL)
        with suppress(OSError):
            subprocess.Popen(
                ["cat"], stdin=pipe, stdout=file, stderr=subprocess.DEVNULL, start_new_session=True
            )
        os.close(pipe)

    def _close(self) -> None:
        while self._files:
            with suppress(OSError):
                os.close(self._files.popitem()[1])
