"""Find the exception that a loop keeps catching, in a process that is busy but makes no progress.

`values.py` calls this from the probe's thread, when the supervisor (the safelaunch process that
watches the ranks) wants details for a report. "The main thread" is the thread that trains.
"""

from __future__ import annotations

import sys
from time import monotonic

from . import connection, frames, lines
from .hints import Any, Json
from .objects import USER_CODE, class_name, package_of
from .unpatched import get_ident, sleep

_WATCH_SECONDS = 0.25  # how long the main thread is watched
_SAMPLE_PAUSE_SECONDS = 0.00002
_MONITORING_POLL_SECONDS = _WATCH_SECONDS / 50
_MAX_EXCEPTIONS = 8  # Keep few, because an exception keeps its frames alive, and so their tensors.
_CONTROL_FLOW_EXCEPTIONS = (StopIteration, StopAsyncIteration, GeneratorExit)


def repeated_exception() -> Json | None:
    """Watch the main thread briefly, and describe an exception that the user's code caught twice.

    Two exceptions count as the same if they have the same type and were raised on the same line.
    Return None if there is no such pair.
    """
    caught: list[Any] = []
    if lines.is_recording:  # The probe holds a `sys.monitoring` tool id.
        _collect_by_monitoring(caught)
    else:
        _collect_by_sampling(caught)
    sleep(_SAMPLE_PAUSE_SECONDS)  # The last exception may not have reached its handler yet.
    origins = set()
    for error in caught:
        if not _is_caught_by_user_code(error):
            continue
        description = frames.describe_exception(error)
        if description and description["stack"]:
            origin = class_name(error), description["stack"][0]
            if origin in origins:
                return description
            origins.add(origin)
    return None


def _is_caught_by_user_code(error: Any) -> bool:
    """Return whether the user's own code, and not a library, has caught this exception."""
    # A traceback begins at the frame that has caught the exception.
    traceback = frames.traceback_of(error)
    return bool(traceback) and package_of(traceback.tb_frame.f_globals) == USER_CODE


def _add_if_new(caught: list[Any], error: Any) -> None:
    """Append an exception, unless it is the last one again, is no error, or the list is full."""
    if error is None or (caught and caught[-1] is error):
        return
    if len(caught) < _MAX_EXCEPTIONS and not issubclass(type(error), _CONTROL_FLOW_EXCEPTIONS):
        caught.append(error)


def _collect_by_monitoring(caught: list[Any]) -> None:
    """Fill `caught` through `sys.monitoring`, which reports every exception that is handled."""

    def on_handled(code: Any, offset: int, error: Any) -> None:
        is_user_code = package_of(sys._getframe(1).f_globals) == USER_CODE
        if is_user_code and get_ident() == connection.main_thread:
            _add_if_new(caught, error)

    monitoring = lines.monitoring
    event = monitoring.events.EXCEPTION_HANDLED
    usual_events = monitoring.get_events(lines.TOOL_ID)
    monitoring.register_callback(lines.TOOL_ID, event, on_handled)
    monitoring.set_events(lines.TOOL_ID, usual_events | event)
    try:
        deadline = monotonic() + _WATCH_SECONDS
        while len(caught) < _MAX_EXCEPTIONS and monotonic() < deadline:
            sleep(_MONITORING_POLL_SECONDS)
    finally:
        monitoring.set_events(lines.TOOL_ID, usual_events)
        monitoring.register_callback(lines.TOOL_ID, event, None)


def _collect_by_sampling(caught: list[Any]) -> None:
    """Fill `caught` by sampling the main thread very often.

    This finds an exception only if its handler lets other threads run, as one that logs does.
    """
    deadline = monotonic() + _WATCH_SECONDS
    while len(caught) < _MAX_EXCEPTIONS and monotonic() < deadline:
        _add_if_new(caught, frames.exception_in(connection.main_thread))
        sleep(_SAMPLE_PAUSE_SECONDS)
