"""What a thread waits for, from its stack and its system call."""

from __future__ import annotations

import os
from itertools import takewhile

from ..base import procfs
from ..base.iterables import first
from ..base.procfs import descriptors, lock_holder
from ..model import Awaited, Stack, Wait
from ..model.stacks import is_stdlib_frame
from ..model.torch_calls import has_frame_matching, waits_for_loader
from . import sockets, syscalls

FOR_PROCESSES = (Awaited.LOADER, Awaited.CHILD, Awaited.PROCESS, Awaited.RESULT)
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
# Any other call has the name of what it waits for.
_BY_CALL = {"futex": "lock", "semaphore": "process", "accept": "caller", "write": "reader"}
_TERMINALS = ("/dev/pts/", "/dev/tty", "/dev/console")


def wait_of(
    pid: int, call: syscalls.Syscall, stack: Stack, connections: sockets.Connections
) -> Wait:
    if waits_for_loader(stack):
        return Wait(Awaited.LOADER)
    if call.name in ("running", "unknown"):
        return Wait(Awaited.UNKNOWN) if call.name == "unknown" else Wait()
    if is_at_a_prompt(pid, call):
        return Wait(Awaited.PROMPT)
    name = procfs.descriptor(pid, call.descriptors[0]) if call.descriptors else ""
    if call.name == "lock":
        return Wait(Awaited.FILE_LOCK, name, lock_holder(pid))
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
    return Wait(Awaited(_BY_CALL.get(call.name, call.name)))


def _by_stack(stack: Stack) -> Awaited | None:
    standard = tuple(takewhile(is_stdlib_frame, stack))
    return first(kind for place, kind in _BY_STACK.items() if has_frame_matching(standard, place))


def is_at_a_prompt(pid: int, call: syscalls.Syscall) -> bool:
    """It reads what is typed, and the job is in the terminal's foreground."""
    try:
        if call.name not in ("read", "poll") or os.tcgetpgrp(0) != os.getpgrp():
            return False
    except OSError:
        return False
    # What is typed reaches the ranks of our own torchrun through a pipe that we hold too.
    ours = {name for name in descriptors(os.getpid()).values() if name.startswith("pipe:")}
    names = (procfs.descriptor(pid, fd) for fd in call.descriptors)
    return any(name.startswith(_TERMINALS) or name in ours for name in names)
