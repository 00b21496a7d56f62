"""The supervisor's questions, a letter each, and their answers."""

from __future__ import annotations

import sys
from time import monotonic_ns

from . import calls, connection, frames, groups, sockets, steps, threads, values
from .frames import stack_of
from .hints import Function, Json
from .unpatched import sleep

_MOMENT = 0.001  # The probe cannot import base/timings.py.

is_answering = False
_last_counts: tuple[list[int], int] = [], 0


def finish() -> None:
    """At exit. Python can crash if it ends while our thread is in torch, or has yet to run."""
    groups.is_torn_down = True
    for _ in range(1000):
        if not is_answering and not connection.is_starting:
            return
        sleep(_MOMENT)


def answer(question: str) -> Json:
    global is_answering
    is_answering = True
    try:
        kind, work_out = _QUESTIONS[question]
        return {"kind": kind, **work_out()}
    except Exception:
        return {"kind": "puzzled"}  # The script has changed something under us.
    finally:
        is_answering = False


def _progress(is_still: bool) -> Json:
    global _last_counts
    sockets.watch(is_still)
    before = _last_counts
    _last_counts = (groups.sequences(), calls.side_calls)
    cpu = threads.main_cpu()
    stack = stack_of(connection.main_thread)
    found = {
        "at": monotonic_ns(),
        "stack": stack,
        "sequences": _last_counts[0],
        "has_torch": "torch" in sys.modules,
        "has_groups": bool(groups.every()),
        "finished": calls.finished,
        "side_calls": calls.side_calls,
        "is_waiting": calls.is_waiting,
        "is_a_thread_waiting": bool(calls.blocked),
        "polls": calls.polls,
        "messages": calls.messages,
        "step": steps.count,
        "cpu": cpu,
        "main": connection.main_id,
        "handling": frames.describe(frames.exception_in(connection.main_thread)),
        "uncaught": frames.describe(getattr(sys, "last_value", None)),
    }
    if before[0] == _last_counts[0]:
        # The recorder reads this table without a lock, so leave it alone while groups are busy.
        found["status"] = groups.status()
    elif before[1] == _last_counts[1]:
        return found  # The job trains, so we hold the GIL no longer.
    found.update(threads_cpu=threads.cpu(), awaited_threads=threads.awaited(stack))
    if is_still:
        found["socket_bytes"] = list(sockets.moved.items())
        found["is_debugged"] = threads.is_in_a_debugger()
    return found


def _flush() -> Json:
    """The job is about to be ended, and what it has printed is not to be lost."""
    if sys.__stdout__:
        sys.__stdout__.flush()
    return {}


_QUESTIONS: dict[str, tuple[str, Function]] = {
    "p": ("answer", lambda: _progress(is_still=False)),
    "s": ("answer", lambda: _progress(is_still=True)),
    "r": ("recorder", groups.in_full),
    "f": ("frames", lambda: {"pickles": groups.with_frames()}),
    "v": ("inspection", values.inspect),
    "t": ("inspection", lambda: {"helpers": values.helpers()}),
    "x": ("inspection", values.inspect_while_busy),
    "e": ("flushed", _flush),
}
