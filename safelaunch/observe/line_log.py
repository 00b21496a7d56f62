"""Read the log of the lines of the user's code that a rank has run.

The probe (safelaunch's code inside the rank) records each line when it first runs, and hands the
log's descriptor to the supervisor. A report compares the ranks' logs to find the branches that only
some of them took. The log is a file in memory, with one entry on each line:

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

_MOST_BYTES = 64_000_000  # that are read of one log
_MOST_NEWEST = 1000  # lines whose times are kept
_FILE_ENTRY = rb"(?m)^F ([0-9]+) (.*)\n"
_LINE_ENTRY = rb"(?m)^L ([0-9]+) ([0-9]{1,7}) ([0-9]{1,18})\n"


class LineLog:
    """Owns the log's descriptor. The log is read only when a report asks for it."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._fd = fd
        weakref.finalize(self, os.close, fd)

    def read(self) -> LinesRun | None:
        """Return the lines that the rank has run so far, or None if the log is of no use."""
        size = min(os.fstat(self._fd).st_size, _MOST_BYTES)
        return parse(os.pread(self._fd, size, 0))


def parse(log: bytes) -> LinesRun | None:
    """Return the lines that a log lists, or None if it is empty or recording has stopped."""
    if not log or b"STOPPED" in log.split(b"\n"):
        return None
    path_by_number = {
        number: os.path.normpath(os.fsdecode(path)) for number, path in re.findall(_FILE_ENTRY, log)
    }
    entries = [
        (path_by_number[number], int(line), int(time))
        for number, line, time in re.findall(_LINE_ENTRY, log)
        if number in path_by_number
    ]
    mask_by_path: dict[str, int] = defaultdict(int)
    for path, line, _ in entries:
        mask_by_path[path] |= 1 << line
    paths = sorted(mask_by_path)
    index_of = {path: index for index, path in enumerate(paths)}
    return LinesRun(
        files=tuple((path, f"{mask_by_path[path]:x}") for path in paths),
        newest=tuple((index_of[path], line, time) for path, line, time in entries[-_MOST_NEWEST:]),
    )


def digest_of(lines: LinesRun) -> int:
    """Return a number above 0 that is equal for ranks that have run the same lines.

    In a large job, a report fetches the full record from only one rank for each digest.
    """
    return zlib.crc32(ascii(lines.files).encode()) + 1
