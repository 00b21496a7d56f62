"""Track the script's threads: which one trains, their CPU time, and which of them it waits for.

"The main thread" is the thread that trains. It is usually the first thread, which is the one that
the process started with, but see `consider_as_main`. A thread has two ids: Python's "ident", and
the kernel's "native id", by which /proc lists it.

`answers.py` sends these readings to the supervisor, the safelaunch process that watches the ranks.
"""

from __future__ import annotations

import sys
from os import getpid
from time import clock_gettime

from . import connection, frames
from .frames import variables_of
from .hints import Json, Stack
from .objects import class_name
from .unpatched import get_ident, get_native_id

# Linux gives each thread a CPU clock. Its id is the complement of the thread's native id, followed
# by three bits for the kind of clock (MAKE_THREAD_CPUCLOCK in the kernel).
_CLOCK_KIND_BITS = 3
_CPUCLOCK_PERTHREAD = 4  # the clock of one thread, and not of its whole process
_CPUCLOCK_SCHED = 2  # the scheduler's exact count of time on a CPU

# A thread whose target is in one of these modules works for a pool or an event loop.
_POOL_MODULES = ("concurrent.futures.thread", "multiprocessing.pool", "asyncio.base_events")
# A thread that has one of these files near the top of its stack is waiting for a pool's result.
_POOL_RESULT_FILES = ("/concurrent/futures/_base.py", "/multiprocessing/pool.py")
# How many of the innermost frames are searched for a wait on a thread, and for a wait on a pool.
_JOIN_SEARCH_DEPTH = 2
_POOL_SEARCH_DEPTH = 4

_IS_RAY_WORKER = sys.argv[0].endswith("/default_worker.py")

_total_cpu_seconds = 0.0  # of the threads other than the main one
_last_cpu_seconds: dict[int, float] = {}  # of each such thread at the last reading, by native id


def _cpu_seconds_of(native_id: int) -> float:
    """Return a thread's CPU time. Raise OSError if the thread has ended.

    The clock's id is computed here, because `time.pthread_getcpuclockid` can crash the process if
    the thread has just ended.
    """
    clock_id = (~native_id << _CLOCK_KIND_BITS) | _CPUCLOCK_PERTHREAD | _CPUCLOCK_SCHED
    return clock_gettime(clock_id)


def main_cpu_seconds() -> float:
    """Return the main thread's CPU time. If it has ended, make the first thread the main one.

    The supervisor compares it between samples, to tell whether the thread is computing.
    """
    try:
        return _cpu_seconds_of(connection.main_native_id)
    except OSError:
        connection.set_main_thread(connection.first_thread, getpid())
        return _cpu_seconds_of(connection.main_native_id)


def consider_as_main(is_joining: bool = False) -> None:
    """Make the calling thread, which is using a process group, the main thread if it qualifies.

    The main thread is the one that called `init_process_group` (`is_joining`), until the first
    thread uses a group too. Ray is a special case: its worker joins in the first thread and then
    trains in another, so there another thread may take over from the first.
    """
    is_ray_handover = _IS_RAY_WORKER and connection.main_native_id == getpid()
    if is_joining or is_ray_handover or get_ident() == connection.first_thread:
        connection.set_main_thread(get_ident(), get_native_id())


def attributes_by_ident() -> dict[int, Json]:
    """Return the `__dict__` of each running `threading.Thread`, apart from the main thread.

    Threads that were not started through `threading`, such as the probe's own, are left out.
    """
    threading = sys.modules.get("threading")
    if not threading:
        return {}
    # Use Thread's own descriptor, since `thread.__dict__` could run the code of a user's subclass.
    attributes_of = vars(threading.Thread)["__dict__"].__get__
    return {
        ident: attributes_of(thread)
        for ident, thread in list(threading._active.items())
        if ident != connection.main_thread and type(thread) is not threading._DummyThread
    }


def other_threads_cpu_seconds() -> float:
    """Return the CPU time that the script's threads, apart from the main one, were seen to use.

    The total is accumulated from call to call, so it does not fall when a thread ends.
    """
    global _total_cpu_seconds, _last_cpu_seconds
    previous = _last_cpu_seconds
    _last_cpu_seconds = {}
    for thread in attributes_by_ident().values():
        try:
            native_id = thread["_native_id"]
            seconds = _cpu_seconds_of(native_id)
        except (OSError, TypeError):  # The thread has ended, or its native id is still None.
            continue
        _last_cpu_seconds[native_id] = seconds
        _total_cpu_seconds += max(0, seconds - previous.get(native_id, 0))
    return _total_cpu_seconds


def awaited_by_main(main_stack: Stack) -> list[int]:
    """Return the native ids of the threads that the main thread is waiting for, given its stack.

    While the main thread only waits, those threads show whether the rank is getting anywhere.
    """
    innermost_calls = [
        (path.rpartition("/")[2], function) for path, _, function in main_stack[:_JOIN_SEARCH_DEPTH]
    ]
    others = attributes_by_ident().values()
    if ("threading.py", "join") in innermost_calls:
        variables = variables_of(frames.frames_of(connection.main_thread)[0])
        if not variables:  # The frame is being traced, so any thread may be the one that is joined.
            return [thread["_native_id"] for thread in others]
        return [variables["self"].native_id]
    if ("threading.py", "_shutdown") in innermost_calls:
        # Python is exiting, and waits for every thread that is not a daemon.
        return [thread["_native_id"] for thread in others if not thread["_daemonic"]]
    if any(path.endswith(_POOL_RESULT_FILES) for path, _, _ in main_stack[:_POOL_SEARCH_DEPTH]):
        # We cannot know which thread is computing the result, so all threads of all pools count.
        return [thread["_native_id"] for thread in others if _is_pool_target(thread.get("_target"))]
    return []


def _is_pool_target(target: object) -> bool:
    """Return whether a thread's target function belongs to a pool or an event loop."""
    return class_name(target) in ("function", "method") and target.__module__ in _POOL_MODULES


def is_in_a_debugger() -> bool:
    """Return whether any thread is paused by debugpy, or by pdb or a debugger built on it.

    A rank that somebody has paused must not be taken for one that hangs.
    """
    for code, _ in frames.locations_in_all_threads():
        is_debugpy = code.co_name == "do_wait_suspend"
        is_pdb = code.co_name == "interaction" and code.co_filename.endswith("/pdb.py")
        if is_debugpy or is_pdb:
            return True
    return False
