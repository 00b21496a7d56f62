"""Answer the supervisor's requests. This code runs in the probe's own thread.

The supervisor is the safelaunch process that watches the ranks. Each of its requests is one letter
(see `_REQUESTS`), which `connection.py` reads and passes to `answer`. observe/probes.py sends the
letters and decodes the answers.

"The main thread" is the thread that trains, which need not be the one the process started with.
"""

from __future__ import annotations

import sys
from time import monotonic_ns

from . import calls, connection, frames, groups, sockets, steps, threads, values
from .frames import stack_of
from .hints import Function, Json
from .unpatched import sleep

# At exit, wait for the probe's thread for about a second at most.
_EXIT_POLL_SECONDS = 0.001
_EXIT_POLLS = 1000

is_answering = False  # True while the probe's thread is in `answer`, and so may be inside torch

# The counters at the previous sample, to see which of them have changed since.
_last_sequences: list[int] = []
_last_side_calls = 0


def stop_before_exit() -> None:
    """Keep the probe's thread out of torch from now on, and wait until that thread is idle.

    Python can crash if it shuts down while the thread is inside torch, or has not yet begun to run.
    """
    groups.is_torn_down = True
    for _ in range(_EXIT_POLLS):
        if not is_answering and not connection.is_thread_starting:
            return
        sleep(_EXIT_POLL_SECONDS)


def answer(request: str) -> Json:
    """Return the message that answers one request. An error gives a message that has no data."""
    global is_answering
    is_answering = True
    try:
        kind, compute_fields = _REQUESTS[request]
        return {"kind": kind, **compute_fields()}
    except Exception:
        # The script may have changed an object while this thread was reading it.
        return {"kind": "puzzled"}
    finally:
        is_answering = False


def _sample(is_idle: bool) -> Json:
    """Return the routine sample: the main thread's stack, and the counters that show progress.

    `is_idle` means that the supervisor has seen no progress, and wants the costlier readings too.
    The keys are the fields of `Answer` in observe/messages.py.
    """
    global _last_sequences, _last_side_calls
    sockets.set_counting(is_idle)
    sequences = groups.sequence_numbers()
    side_calls = calls.side_calls
    has_new_calls = sequences != _last_sequences
    has_new_side_calls = side_calls != _last_side_calls
    _last_sequences = sequences
    _last_side_calls = side_calls
    cpu = threads.main_cpu_seconds()
    stack = stack_of(connection.main_thread)
    sample = {
        "at": monotonic_ns(),
        "stack": stack,
        "sequences": sequences,
        "has_torch": "torch" in sys.modules,
        "has_groups": bool(groups.all_groups()),
        "finished": calls.finished_waits,
        "side_calls": calls.side_calls,
        "is_waiting": calls.is_main_waiting,
        "is_a_thread_waiting": bool(calls.waiting_threads),
        "polls": calls.failed_polls,
        "messages": calls.messages,
        "step": steps.count,
        "cpu": cpu,
        "main": connection.main_native_id,
        "handling": frames.describe_exception(frames.exception_in(connection.main_thread)),
        "uncaught": frames.describe_exception(getattr(sys, "last_value", None)),
    }
    if not has_new_calls:
        # The Flight Recorder reads its status table without a lock, so ask for the table only
        # while the process groups are not issuing calls.
        sample["status"] = groups.recorder_status()
    elif not has_new_side_calls:
        # The new calls are all the main thread's, so the job is training. Release the GIL soon.
        return sample
    sample["threads_cpu"] = threads.other_threads_cpu_seconds()
    sample["awaited_threads"] = threads.awaited_by_main(stack)
    if is_idle:
        sample["socket_bytes"] = list(sockets.bytes_by_thread.items())
        sample["is_debugged"] = threads.is_in_a_debugger()
    return sample


def _flush_stdout() -> Json:
    """Flush standard output, so that nothing is lost when the supervisor ends the job."""
    if sys.__stdout__:
        sys.__stdout__.flush()
    return {}


# For each request's letter: the kind of the answer, and the function that computes its fields.
_REQUESTS: dict[str, tuple[str, Function]] = {
    "p": ("answer", lambda: _sample(is_idle=False)),
    "s": ("answer", lambda: _sample(is_idle=True)),
    "r": ("recorder", groups.recorder_reply),
    "f": ("frames", lambda: {"pickles": groups.recorder_pickles()}),
    "v": ("inspection", values.inspect),
    "t": ("inspection", lambda: {"helpers": values.describe_other_threads()}),
    "x": ("inspection", values.inspect_while_busy),
    "e": ("flushed", _flush_stdout),
}
