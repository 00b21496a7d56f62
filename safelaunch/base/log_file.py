"""The file that debug_log.py writes to: redacted, bounded in size, and written by a thread.

This is a module of its own so that `logging` is imported only when a log is needed.
"""

from __future__ import annotations

import logging
import os
from io import TextIOWrapper
from logging.handlers import QueueHandler, QueueListener, RotatingFileHandler
from queue import Queue

from .console import safe_lines
from .folders import open_to_append

_MOST_BYTES = 5_000_000  # At this size the file becomes safelaunch.log.1, replacing any old one.
_MOST_QUEUED = 10_000  # Once this many records wait, as on a hung mount, new ones are dropped.


class _RedactingFormatter(logging.Formatter):
    """Hides secrets and escapes control characters in each record."""

    def format(self, record: logging.LogRecord) -> str:
        return safe_lines(super().format(record))


class _FileHandler(RotatingFileHandler):
    """Opens the file with `open_to_append`, which is safe in a shared folder."""

    def _open(self) -> TextIOWrapper:
        """Override the method that `logging` calls to open the file, also after a rotation."""
        return open(open_to_append(self.baseFilename), "a", encoding="utf-8")

    def handleError(self, record: logging.LogRecord) -> None:
        """Drop the record, as on a full disk. `logging` would print a traceback for each."""


class _DroppingQueueHandler(QueueHandler):
    """Passes records to the writing thread, and never waits for it."""

    def handleError(self, record: logging.LogRecord) -> None:
        """Drop the record, since the queue is full."""


class LogFile:
    """An open log. Records that are given to `logger` are written by a background thread."""

    def __init__(self, path: str) -> None:
        """Open the file. This blocks, and may raise OSError."""
        self.path = path
        os.close(open_to_append(path))  # This gives a new run folder its .gitignore.
        handler = _FileHandler(path, maxBytes=_MOST_BYTES, backupCount=1)
        handler.setFormatter(_RedactingFormatter("%(asctime)s %(message)s"))
        self._queue: Queue[logging.LogRecord] = Queue(_MOST_QUEUED)
        QueueListener(self._queue, handler).start()
        self.logger = logging.Logger("safelaunch")
        self.logger.addHandler(_DroppingQueueHandler(self._queue))

    def is_written(self) -> bool:
        """Return whether the thread has handled every queued record.

        Flushing the log polls this, so that it can give up if the file's mount hangs.
        """
        return not self._queue.unfinished_tasks
