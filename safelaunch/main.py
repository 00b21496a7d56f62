"""The entry point: which command, and what becomes of a refusal."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from . import __version__
from .base import console
from .base.errors import Refusal
from .config.cli import Arguments, help_text


def main(argv: Sequence[str] | None = None) -> int:
    words, arguments = list(sys.argv[1:] if argv is None else argv), Arguments()
    _fill_closed_streams()
    try:
        return _run(words, arguments)
    except Refusal as refusal:
        from .report.files import refuse

        named = [flag.text for flag in arguments.flags if flag.option == "run-dir"]
        return refuse(refusal, named[-1] if named else os.environ.get("SAFELAUNCH_RUN_DIR"))
    except KeyboardInterrupt:
        return 130
    finally:
        console.stdout.flush(None)
        console.stderr.flush(1)


def _run(words: list[str], arguments: Arguments) -> int:
    if words[:1] == ["doctor"]:
        from .doctor.doctor import doctor

        return doctor(words[1:])
    if words[:1] == ["status"]:
        from .run.status import status

        return status(words[1:])
    if words[:1] == ["explain"]:
        from .report.explain import explain

        return console.show(explain(words[1:]))
    arguments.parse(words)
    if arguments.asks:
        return console.show(
            help_text() if arguments.asks == "help" else f"safelaunch {__version__}"
        )
    from .plan.resolve import resolve_request

    request = resolve_request(words, arguments, dict(os.environ))
    if request.settings.dry_run:
        from .run.dry_run import describe

        return console.show(describe(request))
    from .process import guard
    from .run import job

    # Inside another safelaunch's job, that one must not take our quiet waiting for a stall.
    if outer := sys.modules.get("_safelaunch_probe.line"):
        outer.tell({"kind": "nested"}, standing=True)
    return guard.run(lambda from_guard: job.run(request, from_guard))


def _fill_closed_streams() -> None:
    """Or one of our sockets would take the number, and the ranks would print into it."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
