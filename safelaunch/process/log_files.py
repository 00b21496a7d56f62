"""Write the ranks' log files, rankN.log, for logs.py.

All file operations run in a worker thread. The files may be on a network mount that hangs, and that
must not block the event loop of the supervisor (the safelaunch process that watches the ranks).
"""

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
    """The log files of one attempt, which is one start of the ranks.

    The public methods never block the event loop: they queue work for the thread.
    """

    def __init__(self) -> None:
        self.folder = ""  # where the files are; the starter sets it before it starts the ranks
        self.failed: set[int] = set()  # the ranks whose file cannot be written
        self._files: dict[int, int] = {}  # the open descriptors, by rank
        self._worker = Worker()
        # Each of these two counters is changed by only one thread, so they need no lock.
        self._bytes_queued = 0  # by the event loop
        self._bytes_written = 0  # by the worker thread

    @property
    def backlog(self) -> int:
        """The number of bytes that are queued and not yet written.

        logs.py stops reading the ranks' output while this is too large.
        """
        return self._bytes_queued - self._bytes_written

    def open(self, rank: int) -> None:
        """Open a rank's file for appending, unless it is open already or has failed."""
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
        """Close the files and end the thread, once the work that is queued has been done."""
        if self._worker.calls_left or self._files:
            self._worker.submit(self._close)
        self._worker.close()

    async def flush(self, loop: Loop, is_stopping: bool) -> None:
        """Wait for the thread to finish its work. If it stops making progress, warn and give up.

        `is_stopping` means that a signal has asked the job to stop, and selects the timeout.
        """
        timeout = timings.FILE_ANSWERS if is_stopping else timings.REPORT_WRITTEN
        while calls_left := self._worker.calls_left:
            has_progressed = await loop.poll(
                partial(self._has_fewer_calls_than, calls_left), timeout
            )
            if not has_progressed:
                say(f"{self.folder} does not answer, so the ranks' logs may lack their last lines")
                self._worker = Worker()  # Abandon the stuck thread, so that we wait only once.
                return

    def _has_fewer_calls_than(self, count: int) -> bool:
        return self._worker.calls_left < count

    # The methods below run in the worker thread.

    def _open(self, rank: int) -> None:
        """Open a rank's file. If that fails, warn and mark the rank as failed."""
        if rank in self._files or rank in self.failed:
            return
        path = f"{self.folder}/rank{rank}.log"
        try:
            self._files[rank] = open_to_append(path)
        except OSError as error:
            self.failed.add(rank)
            say(f"rank {rank}'s output is not kept in {path}: {error.strerror}")

    def _write(self, rank: int, data: bytes, fallback: console.Stream | None) -> None:
        """Write the data to a rank's file, and whatever could not be written to `fallback`."""
        unwritten = data
        try:
            while unwritten and rank in self._files and rank not in self.failed:
                written = os.write(self._files[rank], unwritten)
                unwritten = unwritten[written:]
        except OSError as error:
            self.failed.add(rank)
            say(f"rank {rank}'s log is no longer written: {error.strerror}")
        if unwritten and fallback:
            fallback.write(unwritten)
        self._bytes_written += len(data)

    def _keep_copying(self, rank: int, pipe: int) -> None:
        """Start a detached `cat` from the pipe to the rank's file, or to /dev/null without one."""
        file = self._files.get(rank, subprocess.DEVNULL)
        with suppress(OSError):
            subprocess.Popen(
                ["cat"], stdin=pipe, stdout=file, stderr=subprocess.DEVNULL, start_new_session=True
            )
        os.close(pipe)

    def _close(self) -> None:
        while self._files:
            _, fd = self._files.popitem()
            with suppress(OSError):
                os.close(fd)
