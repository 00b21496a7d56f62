"""The entry point: it runs `doctor`, `status` or `explain`, or else launches a job.

For a job, this process forks at once. The child becomes the supervisor, which starts and watches
the ranks (run/job.py). The parent stays as the guard, which cleans up if the supervisor is killed
(process/guard.py). The imports are inside the functions so that the guard loads next to nothing.
"""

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

# Garbage is collected seldom, because the evidence is many small tuples with no reference cycles.
_GC_THRESHOLD = 100_000
_INTERRUPTED = 130  # the usual exit code after Ctrl-C: 128 + SIGINT
_LAST_STANDARD_FD = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `safelaunch` command, and return its exit code. `argv` omits the program's name."""
    words = list(sys.argv[1:] if argv is None else argv)
    gc.set_threshold(_GC_THRESHOLD)
    _open_closed_standard_streams()
    try:
        return _dispatch(words)
    except Refusal as refusal:
        say(str(refusal))
        return refusal.code
    except Exception as error:
        # Left uncaught, it would give exit code 1, by which `status --check` reports a stall.
        report_internal_error(error, "nothing was done")
        return REFUSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    finally:
        console.stdout.flush(None)
        console.stderr.flush(timings.TICK)


def _dispatch(words: list[str]) -> int:
    """Run the subcommand that the first word names, or else a job. Return the exit code."""
    subcommand = words[0] if words else ""
    if subcommand == "doctor":
        from .doctor.doctor import doctor

        return doctor(words[1:])
    if subcommand == "status":
        from .run.status import status

        return status(words[1:])
    if subcommand == "explain":
        from .report.causes import explain

        return console.show(explain(words[1:]))
    return _run_job(words)


def _run_job(words: list[str]) -> int:
    """Fork the supervisor, guard it until it exits, and return the job's exit code."""
    from .process import guard

    start_info = StartInfo(os.getpid(), time.time())

    def supervise(from_guard: int) -> int:
        from .run import job

        return job.run(words, start_info, from_guard)

    code = guard.run(supervise)
    if code < 0:  # A signal has killed the supervisor, so the guard reports in its place.
        from .run import job

        job.report_kill(words, start_info, "the supervisor", -code)
    return exit_code(code)


def _open_closed_standard_streams() -> None:
    """Open /dev/null on each of descriptors 0, 1 and 2 that is closed.

    Otherwise one of our sockets would get that number, and the ranks would print into it.
    """
    fd = os.open(os.devnull, os.O_RDWR)
    while fd <= _LAST_STANDARD_FD:
        os.set_inheritable(fd, True)
        fd = os.open(os.devnull, os.O_RDWR)
    os.close(fd)
