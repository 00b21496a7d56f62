"""Read the source files that a report quotes. This blocks, so call it in a thread."""

from __future__ import annotations

import os
import tokenize
from collections.abc import Iterable
from contextlib import suppress

from ..base import timings

_MOST_CHARACTERS = 2_000_000


def read(paths: Iterable[str], started_at: float) -> dict[str, str]:
    """Return the text of each file that can be read.

    A file that was edited after `started_at` is left out: it no longer says what the job runs.
    """
    texts = {}
    for path in paths:
        with suppress(OSError, SyntaxError, ValueError, LookupError):  # as for a bad encoding
            if (
                os.path.isfile(path)
                and os.path.getmtime(path) <= started_at + timings.CLOCKS_DIFFER
            ):
                with tokenize.open(path) as file:
                    texts[path] = file.read(_MOST_CHARACTERS)
    return texts
