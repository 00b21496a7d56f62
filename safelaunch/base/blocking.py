"""Calls that may block, and so run off the loop: other programs, DNS, files on a network mount."""

from __future__ import annotations

import os
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Generic, NamedTuple

from . import timings
from .iterables import T
from .types import Callback, Environ

_reaping = threading.Lock()
_reaped: deque[tuple[int, int, float]] = deque(maxlen=1000)  # pid, exit code and time


class Background(threading.Thread, Generic[T]):
    """A call in a thread that does not hold up our exit, as an executor's would if it hung."""

    def __init__(self, call: Callable[[], T], then: Callback = bool) -> None:
        super().__init__(daemon=True)
        self.call, self.then, self.is_done = call, then, False
        self.result: T | None = None
        self.error: Exception | None = None
        try:
            self.start()
        except RuntimeError:  # The job has used up its threads. To block is better than to fail.
            self.run()

    def run(self) -> None:
        try:
            self.result = self.call()
        except Exception as error:
            self.error = error
        self.is_done = True
        self.then()


def each_within(seconds: float, calls: Sequence[Callable[[], T]]) -> list[T | None]:
    """Run the calls side by side. One that is late, or raises OSError, gives None."""
    deadline = time.monotonic() + seconds
    threads = list(map(Background, calls))
    for thread in threads:
        if not thread.is_done:
            thread.join(max(0, deadline - time.monotonic()))
        if thread.error and not isinstance(thread.error, OSError):
            raise thread.error
    return [thread.result for thread in threads]


def within(seconds: float, call: Callable[[], T]) -> T | None:
    return each_within(seconds, [call])[0]


def wait_for(condition: Callback, seconds: float) -> object:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(timings.POLL_INTERVAL)
    return met


class Result(NamedTuple):
    code: int | None  # None if it hung, or was stopped
    output: str

    @property
    def last_line(self) -> str:
        return "".join(self.output.strip().splitlines()[-1:])


def ask(*argv: str, seconds: float = 0) -> str:
    """A program's output, or nothing if it is missing, fails or hangs."""
    try:
        result = run(argv, seconds or timings.PROGRAM_ANSWERS)
    except OSError:
        return ""
    return result.output if result.code == 0 else ""


def run(
    argv: Sequence[str],
    seconds: float,
    *,
    between_lines: float | None = None,
    env: Environ | None = None,
    stop: Callback = lambda: False,
    with_errors: bool = False,
) -> Result:
    """With `between_lines`, the time limit starts anew with that whenever the program prints."""
    errors = subprocess.STDOUT if with_errors else subprocess.DEVNULL
    started_at = time.monotonic()
    child = subprocess.Popen(
        argv, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
    )
    output = b""
    deadline = time.monotonic() + seconds
    try:
        while child.returncode is None and time.monotonic() < deadline and not stop():
            try:
                output = child.communicate(timeout=timings.POLL_INTERVAL)[0]
            except subprocess.TimeoutExpired as so_far:
                if between_lines and (so_far.output or b"") != output:
                    deadline = time.monotonic() + between_lines
                output = so_far.output or b""
        return Result(_exit_code(child, started_at), output.decode(errors="replace"))
    finally:
        child.kill()  # We do not wait for it: inside a wedged driver it will not die.


def _exit_code(child: subprocess.Popen[bytes], started_at: float) -> int | None:
    """Return a child's exit code. If `reap_any` took its status first, Popen reports 0."""
    if child.returncode != 0:
        return child.returncode
    with _reaping:
        taken = (code for pid, code, at in _reaped if pid == child.pid and at >= started_at)
        return next(taken, 0)


def reap_any() -> tuple[int, int] | None:
    """Reap one child that has ended. Return its pid and exit code, which is negative for a signal.

    The supervisor adopts orphans, so it must wait for any child, and may take one of `run`'s.
    """
    with _reaping, suppress(ChildProcessError):
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid:
            _reaped.append((pid, os.waitstatus_to_exitcode(status), time.monotonic()))
            return _reaped[-1][:2]
    return None


def replace(path: str, text: str, mode: int = 0o666) -> None:
    """A reader sees the old file or the whole new one."""
    draft = f"{path}.{os.urandom(8).hex()}.tmp"
    opener = partial(os.open, mode=mode)
    try:
        with open(draft, "x", encoding="utf-8", opener=opener) as file:
            file.write(text)
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.unlink(draft)


class Worker:
    """A thread that makes calls in order, so that a hung mount holds up only those calls."""

    def __init__(self) -> None:
        self.calls_left = 0
        self._calls: SimpleQueue[Callback | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def submit(self, call: Callback) -> None:
        """Queue a call. It must handle its own errors."""
        with self._lock:
            self.calls_left += 1
        self._calls.put(call)
        if not self._thread:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()

    def close(self) -> None:
        """Let the thread end once it has made the calls that are queued."""
        self._calls.put(None)

    def _run(self) -> None:
        while call := self._calls.get():
            try:
                call()
            finally:
                with self._lock:
                    self.calls_left -= 1
