"""Calls that may block, and so run off the loop: other programs, DNS, files on a network mount."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from os.path import exists
from subprocess import DEVNULL, PIPE, STDOUT, Popen, TimeoutExpired
from time import monotonic
from typing import Generic, NamedTuple

from . import timings
from .iterables import T
from .types import Argv, Callback, Environ


class Background(threading.Thread, Generic[T]):
    """A call in a thread that does not hold up our exit, as an executor's would if it hung."""

    def __init__(self, call: Callable[[], T], then: Callback = bool):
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
    deadline = monotonic() + seconds
    threads = list(map(Background, calls))
    for thread in threads:
        if not thread.is_done:
            thread.join(max(0, deadline - monotonic()))
        if thread.error and not isinstance(thread.error, OSError):
            raise thread.error
    return [thread.result for thread in threads]


def within(seconds: float, call: Callable[[], T]) -> T | None:
    return each_within(seconds, [call])[0]


def wait_for(condition: Callback, seconds: float) -> object:
    deadline = monotonic() + seconds
    while not (met := condition()) and monotonic() < deadline:
        time.sleep(timings.POLL)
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
    argv: Argv,
    seconds: float,
    *,
    between_lines: float | None = None,
    env: Environ | None = None,
    stop: Callback = lambda: False,
    with_errors: bool = False,
) -> Result:
    """With `between_lines`, the time limit starts anew with that whenever the program prints."""
    errors = STDOUT if with_errors else DEVNULL
    child = Popen(argv, env=env, stdin=DEVNULL, stdout=PIPE, stderr=errors)
    output = b""
    deadline = monotonic() + seconds
    try:
        while child.returncode is None and monotonic() < deadline and not stop():
            try:
                output = child.communicate(timeout=timings.POLL)[0]
            except TimeoutExpired as so_far:
                if between_lines and (so_far.output or b"") != output:
                    deadline = monotonic() + between_lines
                output = so_far.output or b""
        return Result(child.returncode, output.decode(errors="replace"))
    finally:
        child.kill()  # We do not wait for it: inside a wedged driver it will not die.


def replace(path: str, text: str, mode: int = 0o666) -> None:
    """A reader sees the old file or the whole new one."""
    draft = f"{path}.{os.urandom(8).hex()}.tmp"
    opener = partial(os.open, mode=mode)
    try:
        with open(draft, "x", encoding="utf-8", opener=opener) as file:
            file.write(text)
        os.replace(draft, path)
    finally:
        if exists(draft):
            os.unlink(draft)
