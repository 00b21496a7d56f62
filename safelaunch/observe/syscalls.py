"""The system call in which a thread is blocked. Only its arguments are read, and never memory."""

from __future__ import annotations

import os
import re
from functools import cache
from typing import NamedTuple

from ..base import procfs

# The numbers of the calls that do alike. Any other call that blocks is one into a file system.
_NUMBERS = {
    "x86_64": """read 0 19 45 47 299, write 1 20 40 42 44 46, accept 43 288, poll 7, ppoll 271,
        select 23 270, epoll 232 281, epoll2 441, futex 202, wait4 61, waitid 247, lock 72 73,
        sleep 35 219 230, signal 34 128 130, sync 26 74 75 162 277 306""",
    "aarch64": """read 63 65 207 212 243, write 64 66 71 203 206 211, accept 202 242, ppoll 73,
        select 72, epoll 22, epoll2 441, futex 98, wait4 260, waitid 95, lock 25 32,
        sleep 101 115 128, signal 133 137, sync 81 82 83 84 227 267""",
    "ppc64le": """read 3 145 336 337 342 343, write 4 146 186 328 334 335 341, accept 330 344,
        poll 167, ppoll 281, select 142 280, epoll 238 303, epoll2 441, futex 221, wait4 114,
        waitid 272, lock 55 143, sleep 0 162 248, signal 29 176 178,
        sync 36 118 144 148 308 348""",
}
_TIMEOUTS_PLACE = {"futex": 3, "poll": 2, "ppoll": 2, "select": 4, "epoll": 3, "epoll2": 3}
_FUTEX_PRIVATE, _P_PID, _SIGN_BIT = 128, 1, 1 << 31


class Syscall(NamedTuple):
    name: str  # as above; but "semaphore" for a futex between processes, "child", or just "poll"
    has_deadline: bool = False
    descriptors: tuple[int, ...] = ()
    child: int = 0  # 0 for any


@cache
def _names() -> dict[int, str]:
    rows = (row.split() for row in _NUMBERS.get(os.uname().machine, "").split(","))
    return {int(number): row[0] for row in rows for number in row[1:]}


def of(pid: int, thread: int) -> Syscall:
    words = procfs.read(f"/proc/{pid}/task/{thread}/syscall").split()
    if not words or not _names():
        return Syscall("unknown", has_deadline=True)
    if words[0] == b"running":
        return Syscall("running", has_deadline=True)
    name = _names().get(int(words[0]), "files")
    given = [int(word, 16) for word in words[1:]]
    if name in ("read", "write", "lock"):
        return Syscall(name, descriptors=(given[0],))
    if name == "wait4":
        return Syscall("child", child=0 if given[0] & _SIGN_BIT else given[0])
    if name == "waitid":
        return Syscall("child", child=given[1] if given[0] == _P_PID else 0)
    if name not in _TIMEOUTS_PLACE:
        return Syscall(name, has_deadline=name in ("sleep", "signal"))
    # A timeout is a number of milliseconds, which is negative for none, or else a pointer.
    timeout = given[_TIMEOUTS_PLACE[name]]
    has_deadline = not timeout & _SIGN_BIT if name in ("poll", "epoll") else bool(timeout)
    if name == "futex":
        return Syscall(name if given[1] & _FUTEX_PRIVATE else "semaphore", has_deadline)
    if name.startswith("epoll"):
        listed = re.findall(rb"tfd: +([0-9]+)", procfs.read(f"/proc/{pid}/fdinfo/{given[0]}"))
        return Syscall("poll", has_deadline, tuple(map(int, listed[:16])))
    if name == "select" and given[0] == 1:  # The only descriptor below 1 is standard input.
        return Syscall("read", has_deadline, (0,))
    is_a_sleep = not given[0 if name == "select" else 1]
    return Syscall("sleep" if is_a_sleep else "poll", has_deadline)
