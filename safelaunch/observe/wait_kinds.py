"""Work out what a thread waits for, from its Python stack and its system call.

The result lets a report say what a blocked rank waits for. proc_source.py also uses it to choose
the other processes whose activity counts as the rank's own.
"""

from __future__ import annotations

import os
from itertools import takewhile

from ..base import procfs
from ..base.procfs import descriptors, lock_holder
from ..model import Awaited, Stack, Wait
from ..model.stacks import is_stdlib_frame
from ..model.torch_calls import has_frame_matching, waits_for_loader
from . import sockets, syscalls

# The kinds of wait in which a thread may depend on another process of its rank.
FOR_PROCESSES = (Awaited.LOADER, Awaited.CHILD, Awaited.PROCESS, Awaited.RESULT)

# Patterns for the "file:function" of the standard library's frames at the inner end of a stack. The
# first pattern that matches any of those frames wins.
_BY_STACK = {
    r"/subprocess\.py:|/multiprocessing/popen_\w+\.py:": Awaited.CHILD,
    r"/concurrent/futures/_base\.py:|/multiprocessing/pool\.py:": Awaited.RESULT,
    r"/multiprocessing/": Awaited.PROCESS,
    r"/threading\.py:(join|_shutdown)$": Awaited.THREAD,
    r"/queue\.py:": Awaited.QUEUE,
    r"/threading\.py:wait$": Awaited.EVENT,
    r"/(socket|ssl)\.py:(?!accept)": Awaited.ANSWER,
}
# What a system call waits for, if nothing more is known. This has every `Syscall.name` that
# `wait_of` does not handle itself.
_BY_SYSCALL = {
    "accept": Awaited.CALLER,
    "child": Awaited.CHILD,
    "files": Awaited.FILES,
    "futex": Awaited.LOCK,
    "poll": Awaited.POLL,
    "semaphore": Awaited.PROCESS,
    "signal": Awaited.SIGNAL,
    "sleep": Awaited.SLEEP,
    "sync": Awaited.SYNC,
    "write": Awaited.READER,
}
_TERMINALS = ("/dev/pts/", "/dev/tty", "/dev/console")  # how a terminal's path begins


def wait_of(
    pid: int, call: syscalls.Syscall, stack: Stack, connections: sockets.Connections
) -> Wait:
    """Return what a thread of process `pid` waits for, given its system call and its stack."""
    if waits_for_loader(stack):
        return Wait(Awaited.LOADER)
    if call.name == "running":
        return Wait(Awaited.NOTHING)
    if call.name == "unknown":
        return Wait(Awaited.UNKNOWN)
    if is_at_a_prompt(pid, call):
        return Wait(Awaited.PROMPT)

    # The path, pipe or socket behind the descriptor that the call waits on.
    target = procfs.descriptor(pid, call.descriptors[0]) if call.descriptors else ""
    if call.name == "lock":
        return Wait(Awaited.FILE_LOCK, target, lock_holder(pid))
    if call.name in ("read", "write") and target in connections:
        return Wait(Awaited.ANSWER, connections[target].peer)
    if call.child:
        return Wait(Awaited.CHILD, procfs.name_of(call.child))
    if kind := _kind_by_stack(stack):
        return Wait(kind)

    is_a_terminal = target.startswith(_TERMINALS)
    if target.startswith("/") and not is_a_terminal and call.name != "poll":
        return Wait(Awaited.FILES, target)
    if call.name == "read":
        is_standard_input = call.descriptors == (0,)
        return Wait(Awaited.INPUT if is_standard_input or is_a_terminal else Awaited.PROCESS)
    return Wait(_BY_SYSCALL[call.name])


def _kind_by_stack(stack: Stack) -> Awaited | None:
    """Return the kind of wait that the standard library's frames show, if they show one."""
    stdlib_frames = tuple(takewhile(is_stdlib_frame, stack))
    for pattern, kind in _BY_STACK.items():
        if has_frame_matching(stdlib_frames, pattern):
            return kind
    return None


def is_at_a_prompt(pid: int, call: syscalls.Syscall) -> bool:
    """Return whether a call waits for typed input, with the job in the terminal's foreground."""
    if call.name not in ("read", "poll") or not _is_in_the_foreground():
        return False
    # Typed input reaches the ranks of our own torchrun through a pipe, which we hold too.
    our_pipes = {name for name in descriptors(os.getpid()).values() if name.startswith("pipe:")}
    targets = (procfs.descriptor(pid, fd) for fd in call.descriptors)
    return any(target.startswith(_TERMINALS) or target in our_pipes for target in targets)


def _is_in_the_foreground() -> bool:
    """Return whether our standard input is a terminal, with our process group in its foreground."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False
