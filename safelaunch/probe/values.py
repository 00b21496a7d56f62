"""Inspect a rank for a report: its variables, the framework hook it is in, and its other threads.

An inspection is the detailed reading that the supervisor (the safelaunch process that watches the
ranks) asks for only when it writes a report. The supervisor compares the values between ranks, to
explain why they have diverged. `answers.py` calls this module from the probe's thread. The results'
keys are the fields of `Inspection` in model/inspection.py.

"The main thread" is the thread that trains.

None of the user's code runs. No string that a variable holds is sent, except for the names of
hooks, metrics, modules, parameters and threads, and the text of an exception.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import sys
from _collections import deque  # type: ignore[import-not-found]

from . import calls, connection, frames, groups, models, retries, threads
from .frames import stack_of, variables_of
from .hints import Any, Json
from .objects import USER_CODE, attribute_at, attributes, class_name, package_of
from .unpatched import get_ident

_MAX_VALUES = 400
_MAX_THREADS = 50
_MAX_THREAD_NAME_LENGTH = 60
_MAX_METRIC_NAME_LENGTH = 80
_MAX_TUPLE_ITEMS = 9  # that are searched for a signal handler's arguments
_INTEGER_LIMIT = 10**15  # Integers of this size or more are left out.
# A string is sent only as a checksum: its first characters, as a number, modulo a prime.
_CHECKSUM_CHARACTERS = 200
_CHECKSUM_PRIME = 65521

_ModuleType = type(sys)
_CONTAINER_TYPES = (list, tuple, dict, set, frozenset, deque)
_LIGHTNING_PACKAGES = ("lightning", "pytorch_lightning")
# Each framework's counters, with the path of attributes that leads to each from its Trainer.
_LIGHTNING_COUNTERS = {
    "epoch": "fit_loop.epoch_progress.current.completed",
    "step": (
        "fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed"
    ),
    "batches": "fit_loop.epoch_loop.batch_progress.current.completed",
    "batches_per_epoch": "fit_loop.max_batches",
    "val_batches": "fit_loop.epoch_loop.val_loop.batch_progress.current.completed",
    "should_stop": "should_stop",
}
_TRANSFORMERS_COUNTERS = {
    "step": "state.global_step",
    "should_training_stop": "control.should_training_stop",
}


def inspect() -> Json:
    """Return the full inspection. The supervisor asks for this only if the main thread is idle."""
    # Each of the main thread's frames with its local variables, innermost first.
    stack = [(f, variables_of(f) or {}) for f in frames.frames_of(connection.main_thread)]
    user_values = []
    local_values: list[Any] = []
    for frame, variables in stack:
        user_values += _values_in_frame(frame, variables)
        local_values += variables.values()
    framework = _framework_state(stack)
    return {
        **framework,
        "values": [*framework["values"], *user_values[:_MAX_VALUES]],
        "signal": _signal_being_handled(stack),
        "caught": _caught_exception(local_values),
        "no_gradient": models.parameters_without_gradient(),
        "modules": models.fsdp_modules_run([variables.get("self") for _, variables in stack]),
        "helpers": describe_other_threads(),
        "awaited_worker": _awaited_worker(),
        "groups_made": groups.creation_history(),
    }


def inspect_while_busy() -> Json:
    """Return the parts of an inspection that are safe to read while the main thread is running."""
    return {
        "retried": retries.repeated_exception(),
        "helpers": describe_other_threads(),
        "awaited_worker": _awaited_worker(),
    }


def _awaited_worker() -> int:
    """Return the pid of the DataLoader worker whose batch the main thread waits for, or 0."""
    for frame in frames.frames_of(connection.main_thread):
        if frame.f_code.co_name == "rebuild_storage_fd":
            # The main thread is fetching a batch that has been sent, which may be any worker's.
            return 0
        if frame.f_code.co_name == "_try_get_data":
            variables = variables_of(frame) or {}
            iterator = attributes(variables.get("self"))
            # `_rcvd_idx` is the batch that is due next. Its task begins with its worker's index.
            task = iterator.get("_task_info", {}).get(iterator.get("_rcvd_idx"))
            if not task:
                return 0
            worker = iterator["_workers"][task[0]]
            pid = attribute_at(worker, "_popen.pid")
            return pid if type(pid) is int else 0
    return 0


def _caught_exception(local_values: list[Any]) -> Json | None:
    """Describe an exception that the main thread has caught and still holds, or return None."""
    candidates = [
        frames.exception_in(connection.main_thread),
        getattr(sys, "last_value", None),  # pytest keeps the exception of a failed test here.
        *local_values,
    ]
    for candidate in candidates:
        description = frames.describe_exception(candidate)
        if description and description["stack"]:
            return description
    return None


def _summarize(name: str, value: Any) -> list[str]:
    """Return a [label, text] pair for a value, or an empty list if such a value is not shown.

    A number is shown as it is, a string by a checksum, a container by its length, and a tensor by
    its shape. Only the exact built-in types are read, since a subclass could run the user's code.
    """
    kind = type(value)
    if value is None or kind is bool or (kind is int and abs(value) < _INTEGER_LIMIT):
        return [name, str(value)]
    if kind is float:
        return [name, f"{value:.4g}"]
    if kind is str:
        # The checksum shows whether two ranks have the same text, without revealing the text.
        start = value[:_CHECKSUM_CHARACTERS].encode(errors="replace")
        checksum = int.from_bytes(start, "big") % _CHECKSUM_PRIME
        return [name, f"text {checksum}"]
    # `kind in _CONTAINER_TYPES` would compare with `==`, which could run a metaclass's `__eq__`.
    if any(kind is container_type for container_type in _CONTAINER_TYPES):
        return [f"len({name})", str(len(value))]
    if shape := frames.shape_of(value):
        return [f"{name}.shape", shape]
    return []


def _values_in_frame(frame: Any, variables: Json) -> list[list[str]]:
    """Summarize a frame's variables, and the globals and attributes that its code refers to.

    A frame that is not in the user's own code gives an empty list.
    """
    module_globals = frame.f_globals
    if package_of(module_globals) != USER_CODE:
        return []
    names_in_code = frame.f_code.co_names  # the names of both globals and attributes
    used_globals = {name: module_globals[name] for name in names_in_code if name in module_globals}
    rows = []
    for name, value in {**used_globals, **variables}.items():
        fields = {} if type(value) is _ModuleType else attributes(value)
        used_fields = [(field, fields[field]) for field in names_in_code if field in fields]
        rows.append(_summarize(name, value))
        for field, field_value in used_fields:
            rows.append(_summarize(f"{name}.{field}", field_value))
    return [row for row in rows if row]


def _framework_state(stack: list[tuple[Any, Json]]) -> Json:
    """Return where a Lightning or Hugging Face Trainer is, from its frames on the stack.

    Under a Trainer, the only line of the user's on the stack may be the call of `fit()`. The result
    has the Trainer's counters as "values". If they are found, it also has the innermost "hook" that
    is running, and the "key" of the metric that is being logged.
    """
    state: Json = {"values": []}
    for frame, variables in reversed(stack):  # outermost first, so that inner frames overwrite
        package = package_of(frame.f_globals)
        if package not in (*_LIGHTNING_PACKAGES, "transformers"):
            continue
        code = frame.f_code
        owner = variables.get("self")
        if not state["values"] and code.co_filename.endswith("/trainer.py"):
            state["values"] = _trainer_counters(owner, package)
        # `call_event` is how Hugging Face runs a hook. Lightning's functions take a `hook_name`.
        hook = variables.get("event" if code.co_name == "call_event" else "hook_name")
        if type(hook) is str and hook.isidentifier():
            if "callback" in variables:
                hook = f"{class_name(variables['callback'])}.{hook}"
            state["hook"] = hook
        if code.co_filename.endswith("/result.py"):
            for metric in (owner, variables.get("result_metric")):
                metric_name = attribute_at(metric, "meta.name")
                if type(metric_name) is str:
                    state["key"] = metric_name[:_MAX_METRIC_NAME_LENGTH]
    return state


def _trainer_counters(trainer: Any, package: str) -> list[list[str]]:
    """Summarize the counters of a Trainer from this package, leaving out any that it lacks."""
    paths = _LIGHTNING_COUNTERS if package in _LIGHTNING_PACKAGES else _TRANSFORMERS_COUNTERS
    rows = [_summarize(name, attribute_at(trainer, path)) for name, path in paths.items()]
    return [row for row in rows if row]


def _signal_being_handled(stack: list[tuple[Any, Json]]) -> int:
    """Return the number of the signal whose Python handler is on this stack, or 0.

    Python calls a handler with the signal's number and the frame that was interrupted. So a handler
    is recognised by holding its own caller's frame, and the number of a signal that has a handler.
    """
    for frame, variables in stack:
        values = _with_tuples_unpacked(variables)  # The handler may take `*args`.
        if frame.f_back is None or not any(value is frame.f_back for value in values):
            continue
        for value in values:
            if issubclass(type(value), int) and type(value) is not bool:
                number = int.__int__(value)  # `int(value)` could run a subclass's own `__int__`.
                if number in _signal.valid_signals() and callable(_signal.getsignal(number)):
                    return number
    return 0


def _with_tuples_unpacked(variables: Json) -> list[Any]:
    """Return the variables' values, with each tuple replaced by its first few items."""
    values: list[Any] = []
    for value in variables.values():
        if type(value) is tuple:
            values.extend(value[:_MAX_TUPLE_ITEMS])
        else:
            values.append(value)
    return values


def describe_other_threads() -> list[Json]:
    """Describe the threads other than the main one and the probe's, with the fields of `Helper`.

    Threads that are waiting for a collective come first, so that the limit does not drop them.
    """
    attributes_by_ident = threads.attributes_by_ident()
    awaited_native_ids = set(threads.awaited_by_main(stack_of(connection.main_thread)))
    others = set(frames.thread_idents()) - {connection.main_thread, get_ident()}
    waiting_first = sorted(others, key=lambda ident: ident not in calls.waiting_threads)
    descriptions = []
    for ident in waiting_first[:_MAX_THREADS]:
        thread = attributes_by_ident.get(ident)  # None if `threading` did not start it
        description = {
            "name": "" if thread is None else thread["_name"][:_MAX_THREAD_NAME_LENGTH],
            "stack": stack_of(ident),
            "is_awaited": thread is not None and thread["_native_id"] in awaited_native_ids,
            "communicates": ident in calls.waiting_threads,
        }
        descriptions.append(description)
    return descriptions
