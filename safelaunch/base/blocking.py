"""Calls that may block, and so run off the loop: other programs, DNS, files on a network mount."""

from __future__ import annotations

import functools
import os
import selectors
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from subprocess import DEVNULL, PIPE, STDOUT, Popen
from typing import Generic, NamedTuple, TypeVar

from . import timings

T = TypeVar("T")
_MOST_BYTES = 8_000_000  # of a program's output


class Background(threading.Thread, Generic[T]):
    """A call in a thread that does not hold up our exit, as an executor's would if it hung."""

    def __init__(self, call: Callable[[], T], then: Callable[[], object] = bool) -> None:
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
    deadline, threads = time.monotonic() + seconds, list(map(Background, calls))
    for thread in threads:
        if not thread.is_done:
            thread.join(max(0, deadline - time.monotonic()))
        if thread.error and not isinstance(thread.error, OSError):
            raise thread.error
    return [thread.result for thread in threads]


def within(seconds: float, call: Callable[[], T]) -> T | None:
    return each_within(seconds, [call])[0]


class Result(NamedTuple):
    code: int | None  # None if it hung, or was stopped
    output: str

    @property
    def last_line(self) -> str:
        return "".join(self.output.strip().splitlines()[-1:])


def which(program: str, path: str | None = None) -> str | None:
    return shutil.which(program, path=path or None)


def ask(argv: Sequence[str], seconds: float = 0) -> str:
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
    env: Mapping[str, str] | None = None,
    stop: Callable[[], object] = lambda: False,
    with_errors: bool = False,
) -> Result:
    """With `between_lines`, the time limit starts anew with that whenever the program prints."""
    errors = STDOUT if with_errors else DEVNULL
    child = Popen(argv, env=env, stdin=DEVNULL, stdout=PIPE, stderr=errors)
    assert child.stdout
    output, deadline = b"", time.monotonic() + seconds
    output_ready = selectors.DefaultSelector()
    output_ready.register(child.stdout, selectors.EVENT_READ)
    try:
        while time.monotonic() < deadline and not stop():
            if not output_ready.select(timings.POLL):
                continue
            if data := os.read(child.stdout.fileno(), 1 << 16):
                output = (output + data)[-_MOST_BYTES:]
                deadline = time.monotonic() + between_lines if between_lines else deadline
            elif child.poll() is not None:
                break
            else:
                time.sleep(timings.POLL)
    finally:
        if (code := child.poll()) is None:
            child.kill()  # We do not wait for it: inside a wedged driver it will not die.
        output_ready.close()
        child.stdout.close()
    return Result(code, output.decode(errors="replace"))


def replace(path: str, content: Iterable[str], mode: int = 0o666) -> None:
    """A reader sees the old file or the whole new one."""
    draft = f"{path}.{os.urandom(8).hex()}.tmp"
    opener = functools.partial(os.open, mode=mode)
    try:
        with open(draft, "x", encoding="utf-8", opener=opener) as file:
            file.writelines(content)
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.unlink(draft)
