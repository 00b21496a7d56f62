"""Other programs, any of which may be missing or may hang. These calls block."""

from __future__ import annotations

import os
import select
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from . import timings

_MOST_BYTES = 8_000_000


class Result(NamedTuple):
    code: int | None  # None if it hung, or was stopped
    output: str

    @property
    def last_line(self) -> str:
        return "".join(self.output.strip().splitlines()[-1:])


def which(program: str, path: str | None = None) -> str | None:
    import shutil  # Most launches need no search, and this import takes milliseconds.

    return shutil.which(program, path=path or None)


def ask(argv: Sequence[str], seconds: float) -> str:
    """A program's output, or nothing if it is missing, fails or hangs."""
    try:
        result = run(argv, seconds)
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
    from subprocess import DEVNULL, PIPE, STDOUT, Popen

    errors = STDOUT if with_errors else DEVNULL
    child = Popen(argv, env=env, stdin=DEVNULL, stdout=PIPE, stderr=errors)
    assert child.stdout
    output, deadline = b"", time.monotonic() + seconds
    try:
        while time.monotonic() < deadline and not stop():
            if not select.select([child.stdout], [], [], timings.POLL)[0]:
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
        child.stdout.close()
    return Result(code, output.decode(errors="replace"))
