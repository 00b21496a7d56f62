"""Find the system call in which a thread is blocked, from /proc/PID/task/TID/syscall.

That file has the call's number and arguments. The process's memory is never read, so whatever an
argument points to is not known. wait_kinds.py works out from the call what the thread waits for.
"""

from __future__ import annotations

import os
import re
from functools import cache
from typing import NamedTuple

from ..base import procfs

# For each architecture, the numbers of the calls that can block, grouped with those that are alike.
# "read" includes the recv calls, "write" includes the send calls and connect, "lock" is flock or
# fcntl, and "epoll2" is epoll_pwait2. Any other call that blocks is taken for one on a file system.
_NUMBERS = {
    "x86_64": {
        "read": (0, 19, 45, 47, 299),
        "write": (1, 20, 40, 42, 44, 46),
        "accept": (43, 288),
        "poll": (7,),
        "ppoll": (271,),
        "select": (23, 270),
        "epoll": (232, 281),
        "epoll2": (441,),
        "futex": (202,),
        "wait4": (61,),
        "waitid": (247,),
        "lock": (72, 73),
        "sleep": (35, 219, 230),
        "signal": (34, 128, 130),
        "sync": (26, 74, 75, 162, 277, 306),
    },
    "aarch64": {
        "read": (63, 65, 207, 212, 243),
        "write": (64, 66, 71, 203, 206, 211),
        "accept": (202, 242),
        "ppoll": (73,),
        "select": (72,),
        "epoll": (22,),
        "epoll2": (441,),
        "futex": (98,),
        "wait4": (260,),
        "waitid": (95,),
        "lock": (25, 32),
        "sleep": (101, 115, 128),
        "signal": (133, 137),
        "sync": (81, 82, 83, 84, 227, 267),
    },
    "ppc64le": {
        "read": (3, 145, 336, 337, 342, 343),
        "write": (4, 146, 186, 328, 334, 335, 341),
        "accept": (330, 344),
        "poll": (167,),
        "ppoll": (281,),
        "select": (142, 280),
        "epoll": (238, 303),
        "epoll2": (441,),
        "futex": (221,),
        "wait4": (114,),
        "waitid": (272,),
        "lock": (55, 143),
        "sleep": (0, 162, 248),
        "signal": (29, 176, 178),
        "sync": (36, 118, 144, 148, 308, 348),
    },
}
# For the calls that take a timeout, its position among the arguments.
_TIMEOUT_ARGUMENT = {"futex": 3, "poll": 2, "ppoll": 2, "select": 4, "epoll": 3, "epoll2": 3}
_FUTEX_PRIVATE_FLAG = 128  # The futex is not shared with other processes.
_P_PID = 1  # waitid waits for one given pid.
_SIGN_BIT = 1 << 31  # of a C int
_MOST_POLLED_DESCRIPTORS = 16


class Syscall(NamedTuple):
    """What a thread is doing in the kernel."""

    # One of "read", "write", "accept", "poll", "lock", "sleep", "signal" and "sync"; or else:
    #   "futex"      a futex within the process
    #   "semaphore"  a futex that is shared between processes
    #   "child"      wait4 or waitid
    #   "files"      any other call
    #   "running"    the thread is not blocked
    #   "unknown"    the kernel does not show the call, or we do not know the architecture
    name: str
    has_deadline: bool = False  # The thread may wake by itself, as when a timeout runs out.
    descriptors: tuple[int, ...] = ()  # those that it waits on, where they are known
    child: int = 0  # the pid that a "child" call waits for; 0 for any child


@cache
def _names_by_number() -> dict[int, str]:
    """Return this architecture's table of calls, which is empty if we do not know it."""
    groups = _NUMBERS.get(os.uname().machine, {})
    return {number: name for name, numbers in groups.items() for number in numbers}


def of(pid: int, thread: int) -> Syscall:
    """Return the system call that a thread is in. A process's first thread has the id `pid`."""
    words = procfs.read(f"/proc/{pid}/task/{thread}/syscall").split()
    if not words or not _names_by_number():
        return Syscall("unknown", has_deadline=True)
    if words[0] == b"running":
        return Syscall("running", has_deadline=True)
    name = _names_by_number().get(int(words[0]), "files")
    arguments = [int(word, 16) for word in words[1:]]
    if name in ("read", "write", "lock"):
        return Syscall(name, descriptors=(arguments[0],))
    if name == "wait4":
        is_for_any_child = arguments[0] & _SIGN_BIT  # The pid is -1, or a process group's.
        return Syscall("child", child=0 if is_for_any_child else arguments[0])
    if name == "waitid":
        id_type, child = arguments[:2]
        return Syscall("child", child=child if id_type == _P_PID else 0)
    if name in _TIMEOUT_ARGUMENT:
        return _futex_or_poll(pid, name, arguments)
    return Syscall(name, has_deadline=name in ("sleep", "signal"))


def _futex_or_poll(pid: int, name: str, arguments: list[int]) -> Syscall:
    """Describe a call that takes a timeout: futex, or a form of poll, select or epoll."""
    timeout = arguments[_TIMEOUT_ARGUMENT[name]]
    if name in ("poll", "epoll"):
        has_deadline = not timeout & _SIGN_BIT  # It is in milliseconds, and negative for none.
    else:
        has_deadline = timeout != 0  # It is a pointer, and null for none.

    if name == "futex":
        is_private = arguments[1] & _FUTEX_PRIVATE_FLAG
        return Syscall("futex" if is_private else "semaphore", has_deadline)
    if name in ("epoll", "epoll2"):
        fdinfo = procfs.read(f"/proc/{pid}/fdinfo/{arguments[0]}")
        watched = re.findall(rb"tfd: +([0-9]+)", fdinfo)[:_MOST_POLLED_DESCRIPTORS]
        return Syscall("poll", has_deadline, descriptors=tuple(map(int, watched)))

    # For poll, nfds is the number of descriptors. For select, it is the highest one plus 1.
    nfds = arguments[0] if name == "select" else arguments[1]
    if name == "select" and nfds == 1:  # That can only be standard input.
        return Syscall("read", has_deadline, descriptors=(0,))
    return Syscall("poll" if nfds else "sleep", has_deadline)
