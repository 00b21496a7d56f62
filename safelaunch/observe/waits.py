"""What a thread waits for, from its stack and its system call."""

from __future__ import annotations

import os
import re

from ..base import procfs
from ..model import Awaited, Stack, Wait, torch_calls
from . import sockets, syscalls

# By the files of the standard library that the innermost frames are in. The first that fits wins.
_BY_STACK = {
    r"/subprocess\.py:|/multiprocessing/popen_\w+\.py:": Awaited.CHILD,
    r"/concurrent/futures/_base\.py:|/multiprocessing/pool\.py:": Awaited.RESULT,
    r"/multiprocessing/": Awaited.PROCESS,
    r"/threading\.py:(join|_shutdown)$": Awaited.THREAD,
    r"/queue\.py:": Awaited.QUEUE,
    r"/threading\.py:wait$": Awaited.EVENT,
    r"/(socket|ssl)\.py:(?!accept)": Awaited.ANSWER,
}
_BY_CALL = {
    "futex": Awaited.LOCK,
    "semaphore": Awaited.PROCESS,
    "child": Awaited.CHILD,
    "accept": Awaited.CALLER,
    "write": Awaited.READER,
    "poll": Awaited.POLL,
    "sleep": Awaited.SLEEP,
    "signal": Awaited.SIGNAL,
    "files": Awaited.FILES,
    "sync": Awaited.SYNC,
    "unknown": Awaited.UNKNOWN,
}
_LIBRARY = r"/lib(64)?/python3[.0-9]*t?/(?!(site|dist)-packages)"
_TERMINALS = ("/dev/pts/", "/dev/tty", "/dev/console")


def wait_of(pid: int, call: syscalls.Call, stack: Stack, connections: sockets.Connections) -> Wait:
    if torch_calls.waits_for_loader(stack):
        return Wait(Awaited.LOADER)
    if call.name in ("running", "unknown"):
        return Wait(_BY_CALL.get(call.name, Awaited.NOTHING))
    if is_at_a_prompt(pid, call):
        return Wait(Awaited.PROMPT)
    name = procfs.descriptor(pid, call.descriptors[0]) if call.descriptors else ""
    if call.name == "lock":
        return Wait(Awaited.FILE_LOCK, name, procfs.lock_holder(pid, call.descriptors[0]))
    if call.name in ("read", "write") and name in connections:
        return Wait(Awaited.ANSWER, connections[name].peer)
    if call.child:
        return Wait(Awaited.CHILD, procfs.name_of(call.child))
    if kind := _by_stack(stack):
        return Wait(kind)
    if name.startswith("/") and not name.startswith(_TERMINALS) and call.name != "poll":
        return Wait(Awaited.FILES, name)
    if call.name == "read":
        is_input = call.descriptors == (0,) or name.startswith(_TERMINALS)
        return Wait(Awaited.INPUT if is_input else Awaited.PROCESS)
    return Wait(_BY_CALL[call.name])


def _by_stack(stack: Stack) -> Awaited | None:
    places = []
    for frame in stack:
        if not re.search(_LIBRARY, frame.file):
            break
        places.append(f"{frame.file}:{frame.function}")
    found = (kind for each, kind in _BY_STACK.items() if re.search(each, "\n".join(places), re.M))
    return next(found, None)


def is_at_a_prompt(pid: int, call: syscalls.Call) -> bool:
    """It reads what is typed, and the job is in the terminal's foreground."""
    try:
        if call.name not in ("read", "poll") or os.tcgetpgrp(0) != os.getpgrp():
            return False
    except OSError:
        return False
    # What is typed reaches the ranks of our own torchrun through a pipe that we hold too.
    ours = {name for name in procfs.descriptors(os.getpid()).values() if name.startswith("pipe:")}
    names = (procfs.descriptor(pid, fd) for fd in call.descriptors)
    return any(name.startswith(_TERMINALS) or name in ours for name in names)
