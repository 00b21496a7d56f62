"""Report an error that ends the process, and print it unless another rank has already done so.

When all ranks fail in the same way, the user should see one traceback and not one for each rank. So
before a rank prints, it sends the text to the supervisor (the safelaunch process that watches the
ranks), which replies whether to print it. The same goes for argparse's usage errors.
"""

from __future__ import annotations

import sys

from . import arguments, connection, hooks, imports, streams
from .hints import Any, Callable
from .safely import quietly

_MAX_CHARACTERS = 50_000  # A longer text is printed without asking the supervisor.


def install() -> None:
    """Wrap `sys.excepthook` and argparse's `error`."""
    # Replace `__excepthook__` too. Libraries compare the two to see whether the script has a hook.
    imports.wrap(sys, "excepthook", _handle_uncaught_exception)
    sys.__excepthook__ = sys.excepthook
    imports.patch("argparse", "ArgumentParser.error", _handle_usage_error)


def _handle_uncaught_exception(original: Any, kind: Any, error: Any, traceback: Any, /) -> None:
    """Wrap `sys.excepthook`, to report a fatal exception and skip a duplicate traceback."""
    # Python sets `last_value` before it calls the hook, which a script that calls the hook itself
    # does not. At an interactive prompt (`ps1`, or `python -i`), the process survives the error.
    is_uncaught = error is getattr(sys, "last_value", None)
    is_fatal = is_uncaught and not hasattr(sys, "ps1") and not sys.flags.inspect
    # Leave KeyboardInterrupt alone. Python ends by SIGINT after Ctrl-C only if no more code is
    # compiled in the meantime, and the import of `traceback` could compile some.
    if is_fatal and not issubclass(kind, KeyboardInterrupt):
        if quietly(arguments.is_flag_in_traceback, traceback):
            connection.send_message({"kind": "failed_on_our_flag"})
        hooks.report_leaving("raise")
        if quietly(_is_printed_already, lambda: _format_traceback(kind, error, traceback)):
            return
    original(kind, error, traceback)


def _format_traceback(kind: Any, error: Any, traceback: Any) -> str:
    """Return the text that Python prints for an uncaught exception."""
    # This late import runs in the script's own thread, and only when the process is about to exit.
    return "".join(__import__("traceback").format_exception(kind, error, traceback))


def _handle_usage_error(original: Any, parser: Any, message: str) -> Any:
    """Wrap `ArgumentParser.error`, to keep the message for the report and skip a duplicate."""
    text = f"{parser.prog}: error: {message}"
    hooks.usage_error = text
    # A parser that overrides `exit` may do something else with the message than print it.
    has_standard_exit = type(parser).exit is sys.modules["argparse"].ArgumentParser.exit
    if has_standard_exit and quietly(_is_printed_already, lambda: f"{text}\n"):
        parser.exit(hooks.USAGE_ERROR_CODE)
    return original(parser, message)


def _is_printed_already(make_text: Callable[[], str]) -> bool:
    """Return whether another rank has printed this text to the place where we would print it."""
    if not streams.prints_errors_to_the_job():
        return False
    text = make_text()
    if len(text) > _MAX_CHARACTERS:
        return False
    return not connection.ask_permission({"kind": "traceback", "text": text})
