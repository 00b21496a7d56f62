"""The supervisor's questions, a letter each, and their answers."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys
from _thread import _count
from time import clock_gettime_ns, monotonic_ns, sleep

from . import calls, connection, frames, threads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOMENT = 0.001  # The probe cannot import base/timings.py.
_RECORDERS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")

finished = False  # Once this is set, torch may be torn down.
is_answering = False
_last_counts: tuple[list[int], int] = [], 0


def finish() -> None:
    """At exit. Python can crash if it ends while our thread is in torch, or has yet to run."""
    global finished
    finished = True
    for _ in range(1000):
        if not is_answering and not connection.is_starting:
            return
        sleep(_MOMENT)


def answer(question: str) -> dict[str, object]:
    global is_answering
    is_answering = True
    kind = {"r": "recorder", "f": "frames", "e": "flushed"}.get(question, "answer")
    try:
        if kind == "answer":
            return {
                "kind": kind,
                **_progress(),
                **(_other_threads() if question == "d" and not finished else {}),
            }
        if kind == "flushed" and sys.__stdout__:
            sys.__stdout__.flush()  # The job is about to be ended, so keep what it printed.
        if kind == "frames":
            return {"kind": kind, "pickles": _with_frames()}
        return {"kind": kind, **(_recorder() if kind == "recorder" else {})}
    except Exception:
        return {"kind": "puzzled" if kind == "answer" else kind}
    finally:
        is_answering = False


def _progress() -> dict[str, object]:
    global _last_counts
    before, _last_counts = _last_counts, (sequences(), calls.side_waits)
    found = {
        "stack": frames.stack_of(connection.main_thread),
        "sequences": _last_counts[0],
        "finished": calls.finished,
        "side_waits": calls.side_waits,
        "cpu": clock_gettime_ns(connection.main_clock),
        "handling": frames.describe(frames.exception_in(connection.main_thread)),
        "uncaught": frames.describe(getattr(sys, "last_value", None)),
    }
    if before[0] == _last_counts[0]:
        # The recorder reads this table without a lock, so leave it alone while groups are busy.
        found["status"] = _status()
    elif before[1] == _last_counts[1]:
        return found  # The job trains, so we hold the GIL no longer.
    return {**found, "standing": _standing()}


def _standing() -> dict[str, object]:
    call, group, timeout = calls.current or ("", None, None)
    return {
        "at": monotonic_ns(),
        "call": call,
        "group": group,
        "timeout": seconds(timeout),
        "polls": calls.polls,
        "alarm": int(_signal.getitimer(_signal.ITIMER_REAL)[0] + 0.999),
        "threads": _count(),
        "tallies": [[thread, *tally] for thread, tally in list(calls.tallies.items())],
        "sockets": calls.python_sockets(),
    }


def seconds(timeout: Any) -> float:
    """0 for none."""
    if type(timeout) is getattr(sys.modules.get("datetime"), "timedelta", None):
        return float(timeout.total_seconds())
    return timeout if type(timeout) is float else 0


def _world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def _groups() -> list[Any]:
    return [] if finished else list(getattr(_world(), "pg_map", ()))


def sequences() -> list[int]:
    """A number for each process group, which rises with every call on it."""
    numbers = []
    for group in _groups():
        # A backend written in Python would run its own code here.
        if type(group).__module__.startswith("torch."):
            try:
                numbers.append(int(group._get_sequence_number_for_group()))
            except Exception:
                continue
    return numbers


def _dumps(suffix: str, *arguments: bool) -> dict[str, bytes]:
    # A dump before the first group would fix the recorder's size before the script sets it.
    native = sys.modules.get("torch._C._distributed_c10d") if _groups() else None
    found = {backend: getattr(native, name + suffix, None) for backend, name in _RECORDERS.items()}
    if any(os.environ.get(name, "0") != "0" for name in _BLOCKING_WAIT):
        del found["nccl"]  # Nothing retires then, so every call would look pending.
    return {backend: dump(*arguments) for backend, dump in found.items() if dump}


def _with_frames() -> list[str]:
    """Only of a job that is about to be ended."""
    # To name the frames, torch would first import its compiler, which takes seconds.
    torch = vars(sys.modules["torch"])
    torch.setdefault("_inductor", None)
    try:
        return [dump.hex() for dump in _dumps("").values()]
    finally:
        if torch["_inductor"] is None:
            del torch["_inductor"]


def _status() -> dict[str, connection.Json]:
    """The recorders' counters. They come with each group's members, which are many, so cut."""
    status = {}
    try:
        for backend, dump in _dumps("_json", False).items():
            table = dump.partition(b'"pg_status":')[2]
            if table.startswith(b'{"'):
                status[backend] = connection.Json(table[: table.index(b"}}") + 2])
    except Exception:
        return {}
    return status


def _recorder() -> dict[str, object]:
    world = _world()
    configs = list(getattr(world, "pg_backend_config", {}).values())
    return {
        "dumps": {name: connection.Json(dump) for name, dump in _dumps("_json", True).items()},
        "members": {world.pg_names[g]: _runs(sorted(world.pg_group_ranks[g])) for g in _groups()},
        "terms": {world.pg_names[g]: _terms(world, g) for g in _groups()},
        "groups_made": world.group_count,
        "backends": sorted({part.rpartition(":")[2] for c in configs for part in c.split(",")}),
        "used": sum(sequences()) > calls.messages,  # gloo counts sends, and records none.
    }


def _terms(world: Any, group: Any) -> list[object]:
    """Its timeout, and whether it met at a store of its own, which anybody may have joined."""
    try:
        timeout = seconds(group._get_backend(group._device_types[0]).options._timeout)
    except Exception:
        timeout = 0
    return [timeout, _root_store(world, group) is not _root_store(world, world.default_pg)]


def _root_store(world: Any, group: Any) -> Any:
    store = world.pg_map.get(group, (None, None))[1]
    while type(store).__name__ == "PrefixStore":
        store = getattr(store, "underlying_store", None)
    return store


def _runs(ranks: list[int]) -> list[list[int]]:
    """[first, last, step] triples: a group of thousands is usually one."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][0] == runs[-1][1]:
            runs[-1][1:] = rank, rank - runs[-1][0]
        elif runs and rank == runs[-1][1] + runs[-1][2]:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank, 1])
    return runs


def _other_threads() -> dict[str, object]:
    try:
        found = threads.describe()
    except Exception:
        return {}  # A thread has changed something under us. The supervisor asks again.
    rpc = getattr(sys.modules.get("torch._C._distributed_rpc"), "_is_current_rpc_agent_set", bool)
    return {**found, "threaded": found["threaded"] or bool(rpc())}
