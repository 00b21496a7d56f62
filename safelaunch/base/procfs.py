"""Processes as /proc shows them. psutil would double our start-up, and has no per-thread I/O."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

AVAILABLE = sys.platform == "linux"
_TICK = os.sysconf("SC_CLK_TCK")
_READ_AND_WRITE = {"x86_64": (0, 1), "aarch64": (63, 64), "ppc64le": (3, 4)}


class Stat(NamedTuple):
    name: str = ""
    status: str = ""  # empty if the process is gone
    parent: int = 0
    cpu: float = 0
    children_cpu: float = 0  # of those that it has reaped
    major_faults: int = 0
    exit_status: int = 0  # of a zombie
    arguments: tuple[int, int] = (0, 0)  # the addresses between which its command line lies


class Io(NamedTuple):
    read: int = 0
    written: int = 0
    storage: int = 0  # which, unlike the others, rises during one long call


def read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _folder(pid: int, thread: int) -> str:
    return f"/proc/{pid}/task/{thread}" if thread else f"/proc/{pid}"


def _numbers_in(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def threads(pid: int) -> list[int]:
    return _numbers_in(f"/proc/{pid}/task")


def stat(pid: int, thread: int = 0) -> Stat:
    head, _, tail = read(_folder(pid, thread) + "/stat").rpartition(b") ")
    if len(fields := tail.split()) < 50:
        fields += [b"0"] * 50  # Some kernels give fewer.
    user, system, children_user, children_system = map(int, fields[11:15])
    return Stat(
        name=head.partition(b"(")[2].decode(errors="replace"),
        status=fields[0].decode() if tail else "",
        parent=int(fields[1]),
        cpu=(user + system) / _TICK,
        children_cpu=(children_user + children_system) / _TICK,
        major_faults=int(fields[9]),
        exit_status=int(fields[49]),
        arguments=(int(fields[45]), int(fields[46])),
    )


def io(pid: int, thread: int = 0) -> Io | None:
    values = read(_folder(pid, thread) + "/io").split()[1::2]
    if len(values) < 6:
        return None
    return Io(int(values[0]), int(values[1]), int(values[4]) + int(values[5]))


def wakeups(pid: int) -> int:
    """How often the main thread has gone to sleep, and so has been awake."""
    tail = read(f"/proc/{pid}/task/{pid}/status").partition(b"\nvoluntary_ctxt_switches:")[2]
    return int(tail.split()[0]) if tail else 0


def children(pid: int) -> list[int]:
    if _LISTS_CHILDREN:
        lists = (read(f"/proc/{pid}/task/{thread}/children") for thread in threads(pid))
        return [int(child) for text in lists for child in text.split()]
    import psutil

    try:
        return [child.pid for child in psutil.Process(pid).children()]
    except psutil.Error:
        return []


def main_threads_children(pid: int) -> tuple[int, ...]:
    """The youngest is last."""
    return tuple(map(int, read(f"/proc/{pid}/task/{pid}/children").split()))


_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def descendants(pid: int, except_below: frozenset[int] = frozenset()) -> list[int]:
    """Parents before their children."""
    found = [pid]
    for parent in found:
        found += [child for child in children(parent) if child not in except_below]
    return found[1:]


def ancestors(pid: int) -> list[int]:
    """Nearest first; empty if the process is gone."""
    found: list[int] = []
    while (pid := stat(pid).parent) and pid not in found:
        found.append(pid)
    return found


def abstract_sockets(prefix: str) -> list[str]:
    names = (line.rpartition(" @")[2] for line in os.fsdecode(read("/proc/net/unix")).splitlines())
    return sorted({name for name in names if name.startswith(prefix)})


def is_alive(pid: int) -> bool:
    if AVAILABLE:
        # A main thread that has exited is a zombie while the other threads run on.
        status = stat(pid).status
        return status not in ("", "Z", "X") or (status == "Z" and len(threads(pid)) > 1)
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def handles(pid: int, signal: int) -> bool:
    """Whether a process catches, blocks or ignores a signal, rather than die of it."""
    lines = read(f"/proc/{pid}/status").splitlines()
    masks = [
        line.split()[1] for line in lines if line.startswith((b"SigCgt", b"SigIgn", b"SigBlk"))
    ]
    return any(int(mask, 16) >> (signal - 1) & 1 for mask in masks)


def descriptors(pid: int) -> dict[int, str]:
    found = {}
    for fd in _numbers_in(f"/proc/{pid}/fd"):
        try:
            found[fd] = os.readlink(f"/proc/{pid}/fd/{fd}")
        except OSError:
            continue
    return found


def open_for_writing(pid: int, fd: int) -> bool:
    flags = read(f"/proc/{pid}/fdinfo/{fd}").partition(b"flags:")[2].split()
    return bool(flags and int(flags[0], 8) & (os.O_WRONLY | os.O_RDWR))


def blocked_on_terminal(pid: int) -> bool:
    call = read(f"/proc/{pid}/syscall").split()
    if len(call) < 2 or int(call[0]) not in _READ_AND_WRITE.get(os.uname().machine, ()):
        return False
    return descriptors(pid).get(int(call[1], 16), "").startswith(("/dev/pts/", "/dev/tty"))


def oom_kills() -> int:
    """How many processes the kernel has killed for memory, in our cgroup."""
    for line in os.fsdecode(read("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or "memory" in controllers.split(","):
            root, name = ("/memory", "memory.oom_control") if controllers else ("", "memory.events")
            for folder in (path, ""):  # a container may see only its own part of the tree
                text = read(f"/sys/fs/cgroup{root}{folder}/{name}")
                if count := text.partition(b"oom_kill ")[2].split():
                    return int(count[0])
    return 0
