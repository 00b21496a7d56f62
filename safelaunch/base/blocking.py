"""Make calls that may block: other programs, DNS look-ups, and files on a network mount.

Any of these can hang for ever, so this module runs them in daemon threads or with a timeout. Most
functions here still block their caller until that timeout, so a coroutine must call them through
`Loop.in_thread` or `Loop.within`.
"""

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


class _Reaped(NamedTuple):
    """A child whose exit status `reap_any` has collected."""

    pid: int
    code: int
    at: float  # by time.monotonic()


_reaping = threading.Lock()  # held from a waitpid() until its result is in `_reaped`
_reaped: deque[_Reaped] = deque(maxlen=1000)


class Background(threading.Thread, Generic[T]):
    """Runs one call in a daemon thread, starting at once, and then calls `then` in that thread.

    An executor is not used because its threads would hold up our exit if a call hung.
    """

    def __init__(self, call: Callable[[], T], then: Callback = lambda: None) -> None:
        super().__init__(daemon=True)
        self.call = call
        self.then = then
        self.is_done = False
        self.result: T | None = None
        self.error: Exception | None = None
        try:
            self.start()
        except RuntimeError:  # The limit on threads is reached. Blocking is better than failing.
            self.run()

    def run(self) -> None:
        try:
            self.result = self.call()
        except Exception as error:
            self.error = error
        self.is_done = True
        self.then()


def each_within(seconds: float, calls: Sequence[Callable[[], T]]) -> list[T | None]:
    """Run the calls in parallel threads, and return their results after at most `seconds`.

    The result is None for a call that times out or raises OSError. Other errors are raised here.
    """
    deadline = time.monotonic() + seconds
    threads = list(map(Background, calls))
    for thread in threads:
        if not thread.is_done:
            thread.join(max(0, deadline - time.monotonic()))
        if thread.error and not isinstance(thread.error, OSError):
            raise thread.error
    return [thread.result for thread in threads]


def within(seconds: float, call: Callable[[], T]) -> T | None:
    """Run the call in a thread. Return its result, or None if it times out or raises OSError."""
    return each_within(seconds, [call])[0]


def wait_for(condition: Callback, seconds: float) -> object:
    """Poll the condition until it is truthy or `seconds` have passed. Return its last value."""
    deadline = time.monotonic() + seconds
    value = condition()
    while not value and time.monotonic() < deadline:
        time.sleep(timings.POLL_INTERVAL)
        value = condition()
    return value


class Result(NamedTuple):
    """The exit code and output of a program that `run` has run."""

    code: int | None  # None if the program timed out, or was cancelled by `stop`
    output: str

    @property
    def last_line(self) -> str:
        """The last line of output that is not blank, or "". It often says why a program failed."""
        lines = self.output.strip().splitlines()
        return lines[-1] if lines else ""


def ask(*argv: str, seconds: float = 0) -> str:
    """Run a program and return its output, or "" if it is missing, fails or times out.

    If `seconds` is 0, the timeout is `timings.PROGRAM_ANSWERS`.
    """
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
    """Run a program and capture its output. Kill it after `seconds`, or once `stop()` is true.

    With `between_lines`, each new output moves the deadline to that many seconds later. With
    `with_errors`, standard error is captured too. Raises OSError if the program cannot be started.
    """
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
            except subprocess.TimeoutExpired as timeout:
                output_so_far = timeout.output or b""
                if between_lines and output_so_far != output:
                    deadline = time.monotonic() + between_lines
                output = output_so_far
        return Result(_exit_code(child, started_at), output.decode(errors="replace"))
    finally:
        child.kill()  # Do not wait for it: a process that is stuck in a driver never exits.


def _exit_code(child: subprocess.Popen[bytes], started_at: float) -> int | None:
    """Return a child's real exit code, or None if it is still running.

    If `reap_any` collected the status first, Popen wrongly reports 0, so `_reaped` is searched.
    """
    if child.returncode != 0:
        return child.returncode
    with _reaping:
        for reaped in _reaped:
            if reaped.pid == child.pid and reaped.at >= started_at:
                return reaped.code
    return 0


def reap_any() -> tuple[int, int] | None:
    """Reap one child that has ended. Return its pid and exit code, which is negative for a signal.

    Return None if no child has ended. The supervisor adopts orphans, so it must wait for any child.
    That may be one that `run` started, so the status is also kept in `_reaped`.
    """
    with _reaping, suppress(ChildProcessError):
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid:
            code = os.waitstatus_to_exitcode(status)
            _reaped.append(_Reaped(pid, code, time.monotonic()))
            return pid, code
    return None


def replace(path: str, text: str, mode: int = 0o666) -> None:
    """Write a file atomically, so that a reader sees either the old file or the whole new one."""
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
        self.calls_left = 0  # queued or running
        self._calls: SimpleQueue[Callback | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def submit(self, call: Callback) -> None:
        """Queue a call. The call must handle its own errors."""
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
