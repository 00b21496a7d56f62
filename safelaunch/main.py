"""The entry point: which command. A job forks at once, so that its guard loads next to nothing."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Sequence

from .base import console, timings
from .base.errors import Refusal


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    gc.set_threshold(100_000)  # Evidence is many small tuples, and has no cycles.
    _fill_closed_streams()
    try:
        return _run(words)
    except Refusal as refusal:
        from .report.files import refuse

        return refuse(refusal, os.environ.get("SAFELAUNCH_RUN_DIR"))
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

    def supervise(from_guard: int) -> int:
        from .run import job

        return job.run(words, from_guard)

    # Inside another safelaunch's job, that one must not take our quiet waiting for a stall.
    if outer := sys.modules.get("_safelaunch_probe.connection"):
        outer.tell({"kind": "nested"}, standing=True)
    code = guard.run(supervise)
    console.stderr.flush(timings.TICK)
    os._exit(code)  # An orderly exit would take milliseconds, and the guard has nothing to save.


def _fill_closed_streams() -> None:
    """Or one of our sockets would take the number, and the ranks would print into it."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
