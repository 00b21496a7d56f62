"""Write safelaunch.log, which says what safelaunch did and why.

With --debug the log gets every event. Otherwise it is created only to hold the traceback of an
internal error. A thread writes it, so a hung mount does not hold up the supervisor.
"""

from __future__ import annotations

import os
import tempfile
import traceback
from functools import partial
from typing import TYPE_CHECKING

from . import blocking, console, timings

if TYPE_CHECKING:
    from .log_file import LogFile

_wanted_path = ""  # the log's path in the run folder; empty until that folder is known
_is_debugging = False
_file: LogFile | None = None


def configure(folder: str, name: str, is_debugging: bool) -> None:
    """Set where the log belongs, and whether it gets every event. This creates no file."""
    global _wanted_path, _is_debugging, _file
    path = os.path.join(folder, name)
    if _file and path != _wanted_path:
        flush()
        _file = None
    _wanted_path = path
    _is_debugging = is_debugging
    console.on_message = partial(log, "said: %s") if is_debugging else None


def log(message: str, *values: object) -> None:
    """Record an event if --debug is on. The arguments are as for `logging`."""
    if not _is_debugging:
        return
    if file := _open_log():
        file.logger.debug(message, *values)


def report_internal_error(error: Exception, consequence: str) -> None:
    """Print a message about a bug in safelaunch, and save its traceback in the log.

    `consequence` says what this means for the job. With no log, the traceback is printed.
    """
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{os.path.basename(place.filename)}:{place.lineno}"
    message = f"internal error ({type(error).__name__}: {error}, at {where}); {consequence}"
    if file := _open_log():
        file.logger.error("internal error; %s", consequence, exc_info=error)
        flush()
        console.say(f"{message}. The traceback is in {os.path.abspath(file.path)}")
    else:
        lines = traceback.format_exception(type(error), error, error.__traceback__)
        console.say(f"{message}\n{''.join(lines).rstrip()}")


def flush() -> None:
    """Wait briefly for the log's thread to write the queued records."""
    if _file:
        blocking.wait_for(_file.is_written, timings.FILE_ANSWERS)


def _open_log() -> LogFile | None:
    """Return the log, opening it on first use. Return None if it cannot be opened anywhere.

    If the run folder cannot be written, the log goes into a temporary folder.
    """
    global _file, _is_debugging
    if _file:
        return _file
    try:
        # Importing `logging` takes time that every job would otherwise pay before its ranks start.
        from .log_file import LogFile
    except ImportError:  # safelaunch was uninstalled while the job ran.
        return None

    def open_temporary() -> LogFile:
        return LogFile(os.path.join(tempfile.mkdtemp(prefix="safelaunch-"), "safelaunch.log"))

    if _wanted_path:
        _file = blocking.within(timings.LOG_OPENS, partial(LogFile, _wanted_path))
    if not _file:
        _file = blocking.within(timings.LOG_OPENS, open_temporary)
        if not _file:
            _is_debugging = False  # Otherwise every later event would try to open the log again.
        elif _is_debugging:
            console.say(f"{_wanted_path} cannot be written, so the log is {_file.path}")
    return _file


def _forget_in_child() -> None:
    """Turn the log off in a forked child, which has no thread to write it and no events for it."""
    global _file, _is_debugging
    _file = None
    _is_debugging = False


os.register_at_fork(after_in_child=_forget_in_child)
