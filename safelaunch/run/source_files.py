"""Reads the source files that a report quotes, for run/explainer.py and run/status.py."""

from __future__ import annotations

import os
import tokenize
from collections.abc import Iterable
from contextlib import suppress

from ..base import timings

_MAX_CHARACTERS = 2_000_000  # of each file


def read(paths: Iterable[str], started_at: float) -> dict[str, str]:
    """Return the text of each file that can be read. This blocks, so a coroutine needs a thread.

    A file that was edited after `started_at` is left out: it no longer says what the job runs.
    """
    last_valid_edit = started_at + timings.CLOCKS_DIFFER
    texts = {}
    for path in paths:
        # Besides OSError, these are the errors that a bad or unknown encoding raises.
        with suppress(OSError, SyntaxError, ValueError, LookupError):
            if os.path.isfile(path) and os.path.getmtime(path) <= last_valid_edit:
                with tokenize.open(path) as file:
                    texts[path] = file.read(_MAX_CHARACTERS)
    return texts
