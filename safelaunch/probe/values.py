"""What a rank that stands still can tell of itself: its variables, its hook, its other threads.

None of the user's code runs, and no text of the user's is told but the names of a metric, a module
and a parameter, and an exception's.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import sys
from _collections import deque  # type: ignore[import-not-found]

from . import calls, connection, frames, groups, models, retries, threads
from .frames import stack_of, variables_of
from .hints import Any, Json
from .objects import USERS, attributes, class_of, follow, package_of
from .unpatched import get_ident

_MOST_VALUES = 400
_MOST_THREADS = 50
_SIZED = (list, tuple, dict, set, frozenset, deque)
_LIGHTNINGS = ("lightning", "pytorch_lightning")
# Each framework's counters, by the attributes that lead to them from its Trainer.
_OF_LIGHTNING = {
    "epoch": "fit_loop epoch_progress current completed",
    "step": "fit_loop epoch_loop automatic_optimization optim_progress optimizer step total "
    "completed",
    "batches": "fit_loop epoch_loop batch_progress current completed",
    "batches_per_epoch": "fit_loop max_batches",
    "val_batches": "fit_loop epoch_loop val_loop batch_progress current completed",
    "should_stop": "should_stop",
}
_OF_TRANSFORMERS = {
    "step": "state global_step",
    "should_training_stop": "control should_training_stop",
}
_PRIME = 65521


def inspect() -> Json:
    main = [(f, variables_of(f) or {}) for f in frames.of_thread(connection.main_thread)]
    values = [row for frame, own in main for row in _of_frame(frame, own)]
    found = _of_frameworks(main)
    return {
        **found,
        "values": [*found["values"], *values[:_MOST_VALUES]],
        "signal": _signal_in_hand(main),
        "caught": _caught([value for _, own in main for value in own.values()]),
        "no_gradient": models.without_gradient(),
        "modules": models.sharded_modules([own.get("self") for _, own in main]),
        "helpers": helpers(),
        "awaited_worker": _awaited_worker(),
        "groups_made": groups.made_so_far(),
    }


def inspect_while_busy() -> Json:
    """Return what can be read safely from a process that may be running."""
    return {
        "retried": retries.repeated_exception(),
        "helpers": helpers(),
        "awaited_worker": _awaited_worker(),
    }


def _awaited_worker() -> int:
    """Return the pid of the DataLoader worker whose batch the main thread waits for, or 0."""
    for frame in frames.of_thread(connection.main_thread):
        if frame.f_code.co_name == "rebuild_storage_fd":
            return 0  # It is fetching a batch that has been sent, which may be any worker's.
        if frame.f_code.co_name == "_try_get_data":
            loader = attributes((variables_of(frame) or {}).get("self"))
            task = loader.get("_task_info", {}).get(loader.get("_rcvd_idx"))
            pid = follow(loader["_workers"][task[0]], "_popen pid") if task else 0
            return pid if type(pid) is int else 0
    return 0


def _caught(variables: list[Any]) -> Json | None:
    """pytest keeps the exception of a test that has failed where Python keeps the last one."""
    held = [
        frames.exception_in(connection.main_thread),
        getattr(sys, "last_value", None),
        *variables,
    ]
    return next((error for error in map(frames.describe, held) if error and error["stack"]), None)


def _shown(name: str, value: Any) -> list[str]:
    """Its name and its text, or nothing."""
    kind = type(value)
    if value is None or kind is bool or (kind is int and abs(value) < 10**15):
        return [name, str(value)]
    if kind is float:
        return [name, f"{value:.4g}"]
    if kind is str:  # This tells whether two ranks have the same text, and nothing of that text.
        return [
            name,
            f"text {int.from_bytes(value[:200].encode(errors='replace'), 'big') % _PRIME}",
        ]
    if any(kind is each for each in _SIZED):
        return [f"len({name})", str(len(value))]
    return [f"{name}.shape", shape] if (shape := frames.shape_of(value)) else []


def _of_frame(frame: Any, own: Json) -> list[list[str]]:
    """Its variables, and the globals and attributes that its code refers to."""
    code = frame.f_code
    space = frame.f_globals
    if package_of(space) != USERS:
        return []
    rows = []
    used = {name: space[name] for name in code.co_names if name in space}
    for name, value in {**used, **own}.items():
        fields = {} if type(value) is type(sys) else attributes(value)
        inner = [(f"{name}.{each}", fields[each]) for each in code.co_names if each in fields]
        rows += [_shown(*each) for each in [(name, value), *inner]]
    return list(filter(None, rows))


def _of_frameworks(stack: list[tuple[Any, Json]]) -> Json:
    """Under a Trainer, the only line of the user's may be `fit()`. The innermost hook counts."""
    found: Json = {"values": []}
    for frame, own in reversed(stack):
        package = package_of(frame.f_globals)
        owner = own.get("self")
        if package not in (*_LIGHTNINGS, "transformers"):
            continue
        if not found["values"] and frame.f_code.co_filename.endswith("/trainer.py"):
            paths = _OF_LIGHTNING if package in _LIGHTNINGS else _OF_TRANSFORMERS
            pairs = (_shown(name, follow(owner, path)) for name, path in paths.items())
            found["values"] = list(filter(None, pairs))
        hook = own.get("event" if frame.f_code.co_name == "call_event" else "hook_name")
        if type(hook) is str and hook.isidentifier():
            found["hook"] = f"{class_of(own['callback'])}.{hook}" if "callback" in own else hook
        if frame.f_code.co_filename.endswith("/result.py"):
            names = (follow(each, "meta name") for each in (owner, own.get("result_metric")))
            found.update(("key", name[:80]) for name in names if type(name) is str)
    return found


def _signal_in_hand(stack: list[tuple[Any, Json]]) -> int:
    """A handler is given its signal's number, and the frame that it has interrupted."""
    for frame, own in stack:
        given = [v for each in own.values() for v in (each[:9] if type(each) is tuple else [each])]
        if frame.f_back is not None and any(value is frame.f_back for value in given):
            numbers = (v for v in given if issubclass(type(v), int) and type(v) is not bool)
            for number in map(int.__int__, numbers):
                if number in _signal.valid_signals() and callable(_signal.getsignal(number)):
                    return number
    return 0


def helpers() -> list[Json]:
    """The other threads, as model.Helper has them. Those in a collective come first."""
    started = threads.fields_by_ident()
    awaited = set(threads.awaited(stack_of(connection.main_thread)))
    others = set(frames.idents()) - {connection.main_thread, get_ident()}
    return [
        {
            "name": started[ident]["_name"][:60] if ident in started else "",
            "stack": stack_of(ident),
            "is_awaited": ident in started and started[ident]["_native_id"] in awaited,
            "communicates": ident in calls.blocked,
        }
        for ident in sorted(others, key=lambda ident: ident not in calls.blocked)[:_MOST_THREADS]
    ]
