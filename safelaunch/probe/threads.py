"""The script's other threads: how much they compute, and which of them the main thread awaits."""

from __future__ import annotations

import sys
from os import getpid
from time import clock_gettime

from . import connection, frames
from .frames import variables_of
from .hints import Json, Stack
from .objects import class_of
from .unpatched import get_ident, get_native_id

# The modules whose threads work for futures: pools, and event loops.
_POOLS = ("concurrent.futures.thread", "multiprocessing.pool", "asyncio.base_events")
_POOLS_RESULTS = ("/concurrent/futures/_base.py", "/multiprocessing/pool.py")

_IS_RAYS_WORKER = sys.argv[0].endswith("/default_worker.py")

_cpu = 0.0
_cpu_by_thread: dict[int, float] = {}


def clock(thread: int) -> float:
    """Its CPU time, by the kernel's id. To ask pthreads could crash, if it has just ended."""
    return clock_gettime(~thread << 3 | 6)


def main_cpu() -> float:
    """Once a thread that has trained has ended, the first is the main one again."""
    try:
        return clock(connection.main_id)
    except OSError:
        connection.follow(connection.first_thread, getpid())
        return clock(connection.main_id)


def take_over(has_joined: bool = False) -> None:
    """The calling thread uses the process group, and may be the one that trains.

    That is the one that has joined the group, until the first thread uses it too. Ray joins in the
    first thread of a worker, and then trains in another.
    """
    is_rays = _IS_RAYS_WORKER and connection.main_id == getpid()
    if has_joined or is_rays or get_ident() == connection.first_thread:
        connection.follow(get_ident(), get_native_id())


def fields_by_ident() -> dict[int, Json]:
    """The attributes of each `Thread` that the script has started, and that still runs."""
    threading = sys.modules.get("threading")
    if not threading:
        return {}
    # Thread's own descriptor reads these, since a subclass could put its code in the way.
    fields_of = vars(threading.Thread)["__dict__"].__get__
    return {
        ident: fields_of(thread)
        for ident, thread in list(threading._active.items())
        if ident != connection.main_thread and type(thread) is not threading._DummyThread
    }


def cpu() -> float:
    """The CPU seconds that those threads have been seen to use. It does not fall when one ends."""
    global _cpu, _cpu_by_thread
    before = _cpu_by_thread
    _cpu_by_thread = {}
    for fields in fields_by_ident().values():
        try:
            thread = fields["_native_id"]
            _cpu_by_thread[thread] = used = clock(thread)
        except (OSError, TypeError):
            continue
        _cpu += max(0, used - before.get(thread, 0))
    return _cpu


def awaited(stack: Stack) -> list[int]:
    """The kernel's ids of the thread that the main one joins, or of the pools that it waits for."""
    innermost = [(file.rpartition("/")[2], function) for file, _, function in stack[:2]]
    every = fields_by_ident().values()
    if ("threading.py", "join") in innermost:
        given = variables_of(frames.of_thread(connection.main_thread)[0]) or {}
        return [given["self"].native_id]
    if ("threading.py", "_shutdown") in innermost:
        return [fields["_native_id"] for fields in every if not fields["_daemonic"]]
    if any(file.endswith(_POOLS_RESULTS) for file, _, _ in stack[:4]):
        return [fields["_native_id"] for fields in every if _is_a_pools(fields.get("_target"))]
    return []


def _is_a_pools(target: object) -> bool:
    return class_of(target) in ("function", "method") and target.__module__ in _POOLS


def is_in_a_debugger() -> bool:
    """Some thread is paused by pdb or one of its kin, or by debugpy."""
    return any(
        code.co_name == "do_wait_suspend"
        or (code.co_name == "interaction" and code.co_filename.endswith("/pdb.py"))
        for code, _ in frames.places_of_every_thread()
    )
