"""The script's other threads: how much they compute, and which of them the main thread awaits."""

from __future__ import annotations

import sys
from time import clock_gettime

from . import connection, frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The modules whose threads work for futures: pools, and event loops.
_POOLS = ("concurrent.futures.thread", "multiprocessing.pool", "asyncio.base_events")
_POOLS_RESULTS = ("/concurrent/futures/_base.py", "/multiprocessing/pool.py")

_cpu = 0.0
_cpu_by_thread: dict[int, float] = {}


def fields_by_ident() -> dict[int, dict[str, Any]]:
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
    before, _cpu_by_thread = _cpu_by_thread, {}
    for fields in fields_by_ident().values():
        try:
            thread = fields["_native_id"]
            # Linux spells a thread's clock so. To ask pthreads could crash, if it has just ended.
            _cpu_by_thread[thread] = used = clock_gettime(~thread << 3 | 6)
        except (OSError, TypeError):
            continue
        _cpu += max(0, used - before.get(thread, 0))
    return _cpu


def awaited(stack: frames.Stack) -> list[int]:
    """The kernel's ids of the thread that the main one joins, or of the pools that it waits for."""
    innermost = [(file.rpartition("/")[2], function) for file, _, function in stack[:2]]
    every = fields_by_ident().values()
    if ("threading.py", "join") in innermost:
        given = frames.variables_of(frames.of_thread(connection.main_thread)[0]) or {}
        return [given["self"].native_id]
    if ("threading.py", "_shutdown") in innermost:
        return [fields["_native_id"] for fields in every if not fields["_daemonic"]]
    if any(file.endswith(_POOLS_RESULTS) for file, _, _ in stack[:4]):
        return [fields["_native_id"] for fields in every if _is_a_pools(fields.get("_target"))]
    return []


def _is_a_pools(target: object) -> bool:
    is_plain = type(target) is type(cpu) or type(target) is type(cpu.__get__(0))  # or a method
    return is_plain and target.__module__ in _POOLS


def is_in_a_debugger() -> bool:
    """Some thread is paused by pdb or one of its kin, or by debugpy."""
    return any(
        code.co_name == "do_wait_suspend"
        or (code.co_name == "interaction" and code.co_filename.endswith("/pdb.py"))
        for code, _ in frames.places_of_every_thread()
    )
