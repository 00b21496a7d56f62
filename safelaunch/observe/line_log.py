"""Read the log in which a rank's probe records each line of the user's code when it first runs.

The log is a file in memory, with one entry on each line:

    F NUMBER PATH          gives a source file a number
    L NUMBER LINE TIME     that line has run for the first time, at TIME µs by the wall clock
    STOPPED                the probe has stopped recording, so the log is of no use
"""

from __future__ import annotations

import os
import re
import weakref
import zlib
from collections import defaultdict

from ..model import LinesRun

_MOST_BYTES = 64_000_000
_MOST_NEWEST = 1000


class LineLog:
    """Holds the log's descriptor. The log is read only when a report asks for it."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._fd = fd
        weakref.finalize(self, os.close, fd)

    def read(self) -> LinesRun | None:
        size = min(os.fstat(self._fd).st_size, _MOST_BYTES)
        return parse(os.pread(self._fd, size, 0))


def parse(log: bytes) -> LinesRun | None:
    if not log or b"STOPPED" in log.split(b"\n"):
        return None
    named = re.findall(rb"(?m)^F ([0-9]+) (.*)\n", log)
    paths = {number: os.path.normpath(os.fsdecode(path)) for number, path in named}
    entries = re.findall(rb"(?m)^L ([0-9]+) ([0-9]{1,7}) ([0-9]{1,18})\n", log)
    entries = [entry for entry in entries if entry[0] in paths]
    bits: dict[str, int] = defaultdict(int)
    for number, line, _ in entries:
        bits[paths[number]] |= 1 << int(line)
    index = {path: at for at, path in enumerate(sorted(bits))}
    newest = entries[-_MOST_NEWEST:]
    return LinesRun(
        files=tuple((path, f"{bits[path]:x}") for path in index),
        newest=tuple((index[paths[number]], int(line), int(time)) for number, line, time in newest),
    )


def digest_of(lines: LinesRun) -> int:
    """Return a number above 0 that is equal for ranks that have run the same lines."""
    return zlib.crc32(ascii(lines.files).encode()) + 1
