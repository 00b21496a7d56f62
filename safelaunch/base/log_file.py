"""The file behind debug_log.py: redacted, bounded in size, and written by a thread."""

from __future__ import annotations

import logging
import os
from io import TextIOWrapper
from logging.handlers import QueueHandler, QueueListener, RotatingFileHandler
from queue import Queue

from .console import safe_lines
from .folders import open_to_append

_MOST_BYTES = 5_000_000  # Then the file becomes safelaunch.log.1, in place of any older one.
_MOST_QUEUED = 10_000  # records; beyond that, as on a hung mount, they are dropped


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return safe_lines(super().format(record))


class _FileHandler(RotatingFileHandler):
    def _open(self) -> TextIOWrapper:
        return open(open_to_append(self.baseFilename), "a", encoding="utf-8")

    def handleError(self, record: logging.LogRecord) -> None:
        """Drop the record, as on a full disk. `logging` would print a traceback for each."""


class _DroppingQueueHandler(QueueHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Drop the record, since the queue is full."""


class LogFile:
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
        return not self._queue.unfinished_tasks
