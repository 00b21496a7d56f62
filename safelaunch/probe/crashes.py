"""An error that ends a process: it is told at once, and printed unless another rank has done so."""

from __future__ import annotations

import sys

from . import connection, hooks, imports, streams
from .hints import Any
from .safely import quietly

_MOST_CHARACTERS = 50_000


def install() -> None:
    # Both are replaced, since libraries compare them to see whether the script has a hook.
    imports.wrap(sys, "excepthook", _print_once)
    sys.__excepthook__ = sys.excepthook
    imports.patch("argparse", "ArgumentParser.error", _complain_once)


def _print_once(original: Any, kind: Any, error: Any, traceback: Any, /) -> None:
    is_fatal = error is getattr(sys, "last_value", None) and not hasattr(sys, "ps1")
    # After Ctrl-C, Python ends by the signal only if no more code is compiled, as by an import.
    if is_fatal and not sys.flags.inspect and not issubclass(kind, KeyboardInterrupt):
        hooks.leaving("raise")
        text = quietly(_formatted, kind, error, traceback)
        if text and quietly(_may_print, text) is False:
            return
    original(kind, error, traceback)


def _formatted(*error: Any) -> str:
    return "".join(__import__("traceback").format_exception(*error))


def _complain_once(original: Any, parser: Any, message: str) -> Any:
    hooks.complaint = f"{parser.prog}: error: {message}"
    if quietly(_may_print, f"{hooks.complaint}\n") is False:
        parser.exit(2)
    return original(parser, message)


def _may_print(text: str) -> bool:
    if len(text) > _MOST_CHARACTERS or not streams.is_the_jobs(2):
        return True
    return connection.may({"kind": "traceback", "text": text})
