"""The entry point: which command. A job forks at once, so that its guard loads next to nothing."""

from __future__ import annotations

import gc
import os
import sys
import time
from collections.abc import Sequence

from .base import console, timings
from .base.console import say
from .base.debug_log import report_internal_error
from .base.errors import REFUSED, Refusal, exit_code
from .base.launch import StartInfo


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    gc.set_threshold(100_000)  # Evidence is many small tuples, and has no cycles.
    _fill_closed_streams()
    try:
        return _run(words)
    except Refusal as refusal:
        say(str(refusal))
        return refusal.code
    except Exception as error:  # Python's own code would be 1, which `status --check` means.
        report_internal_error(error, "nothing was done")
        return REFUSED
    except KeyboardInterrupt:
        return 130
    finally:
        console.stdout.flush(None)
        console.stderr.flush(timings.TICK)


def _run(words: list[str]) -> int:
    if words[:1] == ["doctor"]:
        from .doctor.doctor import doctor

        return doctor(words[1:])
    if words[:1] == ["status"]:
        from .run.status import status

        return status(words[1:])
    if words[:1] == ["explain"]:
        from .report.causes import explain

        return console.show(explain(words[1:]))
    from .process import guard

    start_info = StartInfo(os.getpid(), time.time())

    def supervise(from_guard: int) -> int:
        from .run import job

        return job.run(words, start_info, from_guard)

    if (code := guard.run(supervise)) < 0:
        from .run import job

        job.report_kill(words, start_info, "the supervisor", -code)
    return exit_code(code)


def _fill_closed_streams() -> None:
    """Or one of our sockets would take the number, and the ranks would print into it."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
