"""Wrap torch's process group calls, to learn which thread issues each and whether it waits for it.

The Flight Recorder, which is torch's own log of collectives, records neither. `answers.py` and
`groups.py` send what is collected here to the supervisor, the safelaunch process that watches the
ranks.

"The main thread" is the thread that trains. A "message" is a point-to-point send or receive. A
"batch" is a set of calls that torch coalesces. A `Work` is torch's handle for an issued call.

The wrappers run for every collective of a healthy job, so they must stay cheap. Each is one Python
frame, and is written out in full rather than built from `imports.wrap`, which takes two.
"""

from __future__ import annotations

import sys
from _collections import deque  # type: ignore[import-not-found]
from _functools import partial  # type: ignore[import-not-found]
from _weakref import ref
from time import time_ns

from . import connection, imports, nccl, sockets, threads
from .hints import Any, Function, Json
from .unpatched import get_ident

_MESSAGE_METHODS = ("send", "recv", "recv_anysource")
_BEGINS_A_BATCH = "_start_coalescing"
_ENDS_A_BATCH = "_end_coalescing"

finished_waits = 0  # the main thread's calls of Work.wait that have ended
failed_polls = 0  # the main thread's calls of Work.is_completed that have returned False
side_calls = 0  # the calls that threads other than the main one have issued
messages = 0  # the sends and receives of all threads
is_main_waiting = False  # True while the main thread is in Work.wait
waiting_threads: set[int] = set()  # the idents of the other threads that are in Work.wait
# A record of each recent call. Its keys are the fields of `IssuedCall` in observe/recorder.py.
issued: deque[Json] = deque(maxlen=nccl.RECORDER_ENTRIES)
# By the id of each Work that the script still holds: its call's record, and a weak reference whose
# callback removes the entry when the Work is freed.
_records_by_work: dict[int, tuple[Json, Any]] = {}


def reset_after_fork() -> None:
    """Forget which threads were waiting. A forked child has none of its parent's other threads."""
    global is_main_waiting
    is_main_waiting = False
    waiting_threads.clear()


def patch_torch(c10d: Any) -> None:
    """Wrap the methods of `Work` and `ProcessGroup`. They are native, so no stack shows them."""
    _replace_method(c10d.Work, "wait", _wrap_wait)
    _replace_method(c10d.Work, "is_completed", _wrap_is_completed)
    for name, method in list(vars(c10d.ProcessGroup).items()):
        # The names of the calls differ between releases of torch, but each returns a Work, and
        # pybind puts the return type in the docstring.
        if "-> c10d::Work" in str(getattr(method, "__doc__", "")) or name == _BEGINS_A_BATCH:
            _replace_method(c10d.ProcessGroup, name, _wrap_call)
    # Make torch.compile skip this module. After a graph break it would otherwise trace the
    # wrappers, and warn about the functions that they call.
    imports.after("torch._dynamo.trace_rules", lambda rules: rules.add(__name__))


def _replace_method(owner: Any, name: str, make_wrapper: Function) -> None:
    """Replace a method of a pybind class by `make_wrapper(original)`, under the original's name."""
    original = getattr(owner, name)
    method = make_wrapper(original)
    # The code object needs the name too. pybind looks at the name of the calling frame to see
    # that a Python override has called back into the native method, and must not be called again.
    method.__code__ = method.__code__.replace(co_name=name)
    method.__name__ = name
    method.__doc__ = original.__doc__
    method.__dict__.update(__wrapped__=original, _torchdynamo_disable=True)
    setattr(owner, name, method)


def _is_main() -> bool:
    """Return whether the calling thread is the main thread, or is running its backward pass.

    On a GPU, autograd runs the main thread's backward pass in a thread of its own.
    """
    return get_ident() == connection.main_thread or (nccl.in_use and _is_in_backward())


def _is_in_backward() -> bool:
    """Return whether the calling thread is inside a backward pass."""
    current_task_id = getattr(sys.modules["torch"]._C, "_current_graph_task_id", None)
    return bool(current_task_id and current_task_id() != -1)


def _wrap_call(original: Function) -> Function:
    """Return a wrapper for a `ProcessGroup` method, which records each call in `issued`."""
    name = original.__name__

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        global side_calls, messages
        if get_ident() != connection.main_thread and not _is_in_backward():
            threads.consider_as_main()
        is_main = _is_main()
        record: Json = {"began": time_ns(), "group": id(self), "is_awaited": is_main}
        if name in (_BEGINS_A_BATCH, _ENDS_A_BATCH):
            record["name"] = name
        elif name in _MESSAGE_METHODS:
            messages += 1
            nccl.record_send_or_receive()
            record.update(name=name, peer=_peer_of(args))
        if not is_main:
            side_calls += 1
            # Count the call as traffic of this thread, in case the main thread is waiting for it.
            sockets.add_bytes(1)
        issued.append(record)
        try:
            work = original(self, *args, **kwargs)
        finally:
            record["returned"] = time_ns()
        # A call of the main thread's counts as awaited only once `Work.wait` is called, except:
        # - If there is no Work, the call is queued on the caller's own stream, which waits for it.
        # - In a backward pass the call comes from a DDP hook, and DDP waits for it in native code.
        if work is not None and is_main and not _is_in_backward():
            record["is_awaited"] = False
            _records_by_work[id(work)] = record, ref(work, partial(_records_by_work.pop, id(work)))
        return work

    return method


def _peer_of(arguments: tuple[Any, ...]) -> int:
    """Return the other rank of a send or receive, as numbered in its group, or -1 if unknown.

    `send` and `recv` take (tensors, rank, tag). `recv_anysource` takes no rank.
    """
    return arguments[1] if len(arguments) == 3 and type(arguments[1]) is int else -1


def _set_flag(work: Any, flag: str) -> None:
    """Set a flag in the record of the call that returned this Work, if there is such a record."""
    if entry := _records_by_work.get(id(work)):
        record, _ = entry
        record[flag] = True


def _wrap_wait(original: Function) -> Function:
    """Return a wrapper for `Work.wait`, which tracks the threads that are waiting."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        global is_main_waiting, finished_waits
        if not _is_main():
            waiting_threads.add(get_ident())
            try:
                return original(self, *args, **kwargs)
            finally:
                waiting_threads.discard(get_ident())
        # The only argument is a timeout. A script that gives one intends to continue without the
        # result, so such a call does not count as awaited.
        if not (args or kwargs):
            _set_flag(self, "is_awaited")
        is_main_waiting = True
        try:
            return original(self, *args, **kwargs)
        finally:
            is_main_waiting = False
            finished_waits += 1

    return method


def _wrap_is_completed(original: Function) -> Function:
    """Return a wrapper for `Work.is_completed`, which counts the main thread's failed polls."""

    def method(self: Any) -> Any:
        global failed_polls
        is_done = original(self)
        if not is_done and _is_main():
            _set_flag(self, "was_polled")
            failed_polls += 1
        return is_done

    return method
