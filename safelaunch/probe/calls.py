"""What torch's recorder leaves out: which thread has issued a call, and whether it waits for it."""

from __future__ import annotations

import sys
from _collections import deque  # type: ignore[import-not-found]
from _functools import partial  # type: ignore[import-not-found]
from _weakref import ref
from time import time_ns

from . import connection, imports, nccl, sockets, threads
from .hints import Any, Function, Json
from .unpatched import get_ident

_MESSAGES = ("send", "recv", "recv_anysource")
_BEGINS_A_BATCH = "_start_coalescing"
_ENDS_A_BATCH = "_end_coalescing"

finished = polls = 0  # by the main thread: its waits that have ended, and its looks in vain
side_calls = messages = 0
is_waiting = False  # The main thread is in Work.wait.
blocked: set[int] = set()  # the other threads that are
issued: deque[Json] = deque(maxlen=nccl.ENTRIES)  # as observe.recorder.IssuedCall has them
_by_work: dict[int, tuple[Json, Any]] = {}  # those whose Work the script still holds


def forget() -> None:
    """In a forked child, which has none of its parent's threads."""
    global is_waiting
    is_waiting = False
    blocked.clear()


def patch_torch(c10d: Any) -> None:
    """These methods are native, so no stack shows them."""
    _replace(c10d.Work, "wait", _waiting)
    _replace(c10d.Work, "is_completed", _polling)
    for name, method in list(vars(c10d.ProcessGroup).items()):
        # Each release has other names for its calls, but all of them give a Work.
        if "-> c10d::Work" in str(getattr(method, "__doc__", "")) or name == _BEGINS_A_BATCH:
            _replace(c10d.ProcessGroup, name, _issuing)
    # After a graph break, torch.compile would trace our methods, and warn of what they call.
    imports.after("torch._dynamo.trace_rules", lambda rules: rules.add(__name__))


def _replace(owner: Any, name: str, make: Function) -> None:
    original = getattr(owner, name)
    method = make(original)
    # A pybind class knows by the name that a subclass's call has come back round to it.
    method.__code__ = method.__code__.replace(co_name=name)
    method.__name__ = name
    method.__doc__ = original.__doc__
    method.__dict__.update(__wrapped__=original, _torchdynamo_disable=True)
    setattr(owner, name, method)


def _is_main() -> bool:
    """On a GPU, autograd runs the main thread's backward pass in a thread of its own."""
    return get_ident() == connection.main_thread or (nccl.in_use and _is_in_backward())


def _is_in_backward() -> bool:
    task = getattr(sys.modules["torch"]._C, "_current_graph_task_id", None)
    return bool(task and task() != -1)


def _issuing(original: Function) -> Function:
    name = original.__name__

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        global side_calls, messages
        if get_ident() != connection.main_thread and not _is_in_backward():
            threads.take_over()
        is_main = _is_main()
        note: Json = {"began": time_ns(), "group": id(self), "is_awaited": is_main}
        if name in (_BEGINS_A_BATCH, _ENDS_A_BATCH):
            note["name"] = name
        elif name in _MESSAGES:
            messages += 1
            nccl.notice_message()
            note.update(name=name, peer=_peer(args))
        if not is_main:
            side_calls += 1
            sockets.count(1)  # A worker that the main thread waits for has moved something.
        issued.append(note)
        try:
            work = original(self, *args, **kwargs)
        finally:
            note["returned"] = time_ns()
        # With no Work, the call was queued on the caller's own stream, which now waits for it.
        # DDP waits in native code for the calls of a hook.
        if work is not None and is_main and not _is_in_backward():
            note["is_awaited"] = False
            _by_work[id(work)] = note, ref(work, partial(_by_work.pop, id(work)))
        return work

    return method


def _peer(arguments: tuple[Any, ...]) -> int:
    return arguments[1] if len(arguments) == 3 and type(arguments[1]) is int else -1


def _mark(work: Any, how: str) -> None:
    if found := _by_work.get(id(work)):
        found[0][how] = True


def _waiting(original: Function) -> Function:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        global is_waiting, finished
        if not _is_main():
            blocked.add(get_ident())
            try:
                return original(self, *args, **kwargs)
            finally:
                blocked.discard(get_ident())
        if not (args or kwargs):  # With a timeout of its own, the script means to go on.
            _mark(self, "is_awaited")
        is_waiting = True
        try:
            return original(self, *args, **kwargs)
        finally:
            is_waiting = False
            finished += 1

    return method


def _polling(original: Function) -> Function:
    def method(self: Any) -> Any:
        global polls
        is_done = original(self)
        if not is_done and _is_main():
            _mark(self, "was_polled")
            polls += 1
        return is_done

    return method
