"""A time limit for calls that have none: DNS, and any file on a network mount."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def each_within(seconds: float, calls: Sequence[Callable[[], T]]) -> list[T | None]:
    """Run the calls side by side. One that is late, or raises OSError, gives None."""
    results: list[T | None] = [None] * len(calls)
    faults: list[Exception] = []

    def run(at: int) -> None:
        try:
            results[at] = calls[at]()
        except OSError:
            pass
        except Exception as fault:
            faults.append(fault)

    threads = [threading.Thread(target=run, args=(at,), daemon=True) for at in range(len(calls))]
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    if faults:
        raise faults[0]
    return list(results)


def within(seconds: float, call: Callable[[], T]) -> T | None:
    return each_within(seconds, [call])[0]
