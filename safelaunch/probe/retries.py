"""Find the exception that a loop keeps catching, in a process that is busy and gets nowhere."""

from __future__ import annotations

import sys
from time import monotonic

from . import connection, frames, lines
from .hints import Any, Json
from .objects import USERS, class_of, package_of
from .unpatched import get_ident, sleep

_SECONDS = 0.25  # for which the main thread is watched
_PAUSE = 0.00002
_MOST_KEPT = 8  # An exception keeps its frames alive, and so their tensors.
_NO_ERRORS = (StopIteration, StopAsyncIteration, GeneratorExit)


def repeated_exception() -> Json | None:
    """Watch the main thread for a moment. Describe an exception that it has caught twice."""
    seen: list[Any] = []
    if lines.is_recording:
        _collect_by_monitoring(seen)
    else:
        _collect_by_sampling(seen)
    sleep(_PAUSE)  # The last one may not have reached its handler yet.
    places = set()
    for error in seen:
        found = frames.describe(error) if _is_caught_by_the_user(error) else None
        if found and found["stack"]:
            place = class_of(error), found["stack"][0]
            if place in places:
                return found
            places.add(place)
    return None


def _is_caught_by_the_user(error: Any) -> bool:
    traceback = frames.traceback_of(error)  # It begins at the frame that has caught the exception.
    return bool(traceback) and package_of(traceback.tb_frame.f_globals) == USERS


def _keep(seen: list[Any], error: Any) -> None:
    is_new = error is not None and not (seen and seen[-1] is error)
    if is_new and len(seen) < _MOST_KEPT and not issubclass(type(error), _NO_ERRORS):
        seen.append(error)


def _collect_by_monitoring(seen: list[Any]) -> None:
    def on_handled(code: Any, offset: int, error: Any) -> None:
        is_the_users = package_of(sys._getframe(1).f_globals) == USERS
        if is_the_users and get_ident() == connection.main_thread:
            _keep(seen, error)

    monitoring = lines.monitoring
    event = monitoring.events.EXCEPTION_HANDLED
    usual_events = monitoring.get_events(lines.TOOL_ID)
    monitoring.register_callback(lines.TOOL_ID, event, on_handled)
    monitoring.set_events(lines.TOOL_ID, usual_events | event)
    try:
        deadline = monotonic() + _SECONDS
        while len(seen) < _MOST_KEPT and monotonic() < deadline:
            sleep(_SECONDS / 50)
    finally:
        monitoring.set_events(lines.TOOL_ID, usual_events)
        monitoring.register_callback(lines.TOOL_ID, event, None)


def _collect_by_sampling(seen: list[Any]) -> None:
    """Look very often. This finds only a handler that lets other threads run, as logging does."""
    deadline = monotonic() + _SECONDS
    while len(seen) < _MOST_KEPT and monotonic() < deadline:
        _keep(seen, frames.exception_in(connection.main_thread))
        sleep(_PAUSE)
