"""Processes as /proc shows them. psutil has neither a thread's I/O nor its system call."""

from __future__ import annotations

import os
import re
import sys
from functools import cache
from pathlib import PurePath

from . import redact
from .words import shorten

# A pid namespace may have kept the host's /proc, where our pids name other processes.
IS_FOREIGN = (
    os.path.islink("/proc/self") and os.path.realpath("/proc/self") != f"/proc/{os.getpid()}"
)
AVAILABLE = sys.platform == "linux" and not IS_FOREIGN
_TICK = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")


class Stat:
    def __init__(self, text: bytes) -> None:
        head, _, tail = text.rpartition(b") ")
        fields = tail.split() + [b"0"] * 50  # Some kernels give fewer.
        self.name = head.partition(b"(")[2].decode(errors="replace")
        self.status = tail[:1].decode()  # empty if the process is gone
        self.parent = int(fields[1])
        self.major_faults = int(fields[9])
        self.cpu = (int(fields[11]) + int(fields[12])) / _TICK
        self.children_cpu = (int(fields[13]) + int(fields[14])) / _TICK  # of those it has reaped
        self.started = int(fields[19]) / _TICK  # seconds after the boot
        self.resident = int(fields[21]) * _PAGE
        self.ignored = int(fields[30])  # a bit for each signal
        self.arguments = int(fields[45]), int(fields[46])  # where its command line lies in memory
        self.exit_status = int(fields[49])  # of a zombie


class Io:
    def __init__(self, text: bytes) -> None:
        values = [*map(int, text.split()[1::2]), 0, 0, 0, 0, 0, 0]
        self.is_known, self.read, self.written = bool(text), values[0], values[1]
        self.storage = values[4] + values[5]  # which, unlike the others, rises during one long call
        self.total = self.read + self.written + self.storage


def read(path: str) -> bytes:
    """Nothing, if the file cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def _folder(pid: int, thread: int = 0) -> str:
    if IS_FOREIGN:
        return os.devnull
    return f"/proc/{pid}/task/{thread}" if thread else f"/proc/{pid}"


def _file(pid: int, name: str, thread: int = 0) -> bytes:
    return read(f"{_folder(pid, thread)}/{name}")


def _number_after(label: bytes, text: bytes) -> int:
    """0 if there is none."""
    return int(b"".join(text.partition(label)[2].split()[:1]) or b"0")


def _numbers_in(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def threads(pid: int) -> list[int]:
    return _numbers_in(_folder(pid) + "/task")


def stat(pid: int, thread: int = 0) -> Stat:
    return Stat(_file(pid, "stat", thread))


def io(pid: int, thread: int = 0) -> Io:
    return Io(_file(pid, "io", thread))


def wakeups(pid: int, thread: int = 0) -> int:
    """How often a thread has gone to sleep, and so has been awake."""
    return _number_after(b"\nvoluntary_ctxt_switches:", _file(pid, "status", thread))


def children(pid: int) -> list[int]:
    if IS_FOREIGN:
        return _foreign_tree().get(pid, [])
    if _LISTS_CHILDREN:
        lists = (_file(pid, "children", thread) for thread in threads(pid))
        return [int(child) for text in lists for child in text.split()]
    import psutil  # It is slow to load, and Linux seldom needs it.

    try:
        return [child.pid for child in psutil.Process(pid).children()]
    except psutil.Error:
        return []


def _foreign_tree() -> dict[int, list[int]]:
    """The children of this process and of all below it, by the pids that they have for us."""

    def pids(name: str) -> list[bytes]:
        return read(f"/proc/{name}/status").partition(b"NSpid:")[2].partition(b"\n")[0].split()

    depth, tree, ahead = len(pids("self")) - 1, {}, [("self", os.getpid())]
    for name, pid in ahead:
        tasks = _numbers_in(f"/proc/{name}/task")
        below = b" ".join(read(f"/proc/{name}/task/{each}/children") for each in tasks).decode()
        found = [(each, int(its[depth])) for each in below.split() if (its := pids(each))]
        tree[pid] = [child for _, child in found]
        ahead += found
    return tree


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
    return sorted(
        {*re.findall(rf" @({re.escape(prefix)}\S*)", os.fsdecode(read("/proc/net/unix")))}
    )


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
    masks = re.findall(rb"Sig(?:Cgt|Ign|Blk):\s*(\w+)", _file(pid, "status"))
    return any(int(mask, 16) >> (signal - 1) & 1 for mask in masks)


def is_python(pid: int) -> bool:
    try:
        return os.path.basename(os.readlink(f"{_folder(pid)}/exe")).startswith("python")
    except OSError:
        return False


def name_of(pid: int) -> str:
    return f"{stat(pid).name or 'a process'} (pid {pid})"


def command_line(pid: int) -> list[str]:
    return os.fsdecode(_file(pid, "cmdline")).rstrip("\0 ").split("\0")


def environ(pid: int) -> dict[str, str]:
    """As the process was started."""
    return dict(re.findall("([^\0=]+)=([^\0]*)", os.fsdecode(_file(pid, "environ"))))


def command_of(pid: int) -> str:
    """Its name is often only `python` or `sh`, so this gives the start of its command."""
    program, *arguments = redact.words(command_line(pid))
    return f"{shorten(' '.join([os.path.basename(program), *arguments]), 50)} (pid {pid})"


def descriptor(pid: int, fd: int) -> str:
    """The file, pipe or socket that it stands for; empty if it is closed."""
    try:
        return os.readlink(f"{_folder(pid)}/fd/{fd}")
    except OSError:
        return ""


def descriptors(pid: int) -> dict[int, str]:
    return {fd: descriptor(pid, fd) for fd in _numbers_in(_folder(pid) + "/fd")}


def lock_holder(pid: int) -> int:
    """The pid that has the lock for which a process waits; 0 if it is not shown."""
    # The kernel lists those that wait for a lock under the number of the one that holds it.
    waits = rb"(?ms)^(\d+): \w+ +\w+ +\w+ +(\d+) .*?^\1: +-> \w+ +\w+ +\w+ +%d " % pid
    found = re.search(waits, read("/proc/locks"))
    return int(found[2]) if found else 0


def _cgroups(controller: str) -> list[str]:
    """Our cgroup's folder and those above it. A container may see only its own, as the top."""
    row = rf"(?m)^\d+:(?:[^:]*\b({controller})\b[^:]*)?:(.*)"  # Version 2 names no controller.
    return [
        os.path.normpath(f"/sys/fs/cgroup/{name}{each}")
        for name, path in re.findall(row, os.fsdecode(read("/proc/self/cgroup")))
        for each in (path, *PurePath(path).parents)
    ]


def cpu_quota() -> int:
    """In whole CPUs; 0 if there is none."""
    for folder in _cgroups("cpu"):
        names = ("max", "cfs_quota_us", "cfs_period_us")  # A cgroup has the first, or the others.
        text = b"".join(read(f"{folder}/cpu.{name}") for name in names)
        if limit := re.match(rb"([1-9]\d*)\s+([1-9]\d*)", text):
            return max(1, int(limit[1]) // int(limit[2]))
    return 0


def _least(controller: str, *names: str) -> int:
    """Of the limits on our cgroup and those above it; 0 if there is none."""
    limits = (read(f"{folder}/{name}").strip() for folder in _cgroups(controller) for name in names)
    return min(map(int, filter(bytes.isdigit, limits)), default=0)


def most_tasks() -> int:
    return _least("pids", "pids.max")


def memory_limit() -> int:
    return _least("memory", "memory.max", "memory.limit_in_bytes")


@cache
def _oom_counter() -> str:
    names = ("memory.events", "memory.oom_control")
    files = (f"{folder}/{name}" for folder in _cgroups("memory") for name in names)
    return next((file for file in files if b"oom_kill " in read(file)), "")


def oom_kills() -> int:
    """How many processes the kernel has killed for memory, in our cgroup."""
    return _number_after(b"oom_kill ", read(_oom_counter()))


def has_the_hosts_pids() -> bool:
    """Return whether we are in the first pid namespace, whose inode number the kernel fixes."""
    try:
        return os.readlink("/proc/self/ns/pid") == "pid:[4026531836]"
    except OSError:
        return False
