"""An error that ends a process: it is told at once, and printed unless another rank has done so."""

from __future__ import annotations

import sys

from . import arguments, connection, hooks, imports, streams
from .hints import Any, Callable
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
        if quietly(arguments.is_held_by, traceback):
            connection.tell({"kind": "failed_on_our_flag"})
        hooks.leaving("raise")
        if quietly(_is_printed_already, lambda: _formatted(kind, error, traceback)):
            return
    original(kind, error, traceback)


def _formatted(*error: Any) -> str:
    return "".join(__import__("traceback").format_exception(*error))


def _complain_once(original: Any, parser: Any, message: str) -> Any:
    hooks.complaint = complaint = f"{parser.prog}: error: {message}"
    # A parser with an `exit` of its own may do something else with the message than print it.
    is_plain = type(parser).exit is sys.modules["argparse"].ArgumentParser.exit
    if is_plain and quietly(_is_printed_already, lambda: f"{complaint}\n"):
        parser.exit(2)
    return original(parser, message)


def _is_printed_already(make_text: Callable[[], str]) -> bool:
    """Return whether another rank has printed this text to the place where we would print it."""
    if not streams.prints_errors_to_the_job():
        return False
    text = make_text()
    return len(text) <= _MOST_CHARACTERS and not connection.may({"kind": "traceback", "text": text})
