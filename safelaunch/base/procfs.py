"""Processes as /proc shows them. psutil has neither a thread's I/O nor its system call."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import PurePath

from . import redact, words

# A pid namespace may have kept the host's /proc, where our pids name other processes.
IS_FOREIGN = (
    os.path.islink("/proc/self") and os.path.realpath("/proc/self") != f"/proc/{os.getpid()}"
)
AVAILABLE = sys.platform == "linux" and not IS_FOREIGN
_TICK, _PAGE = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")


class Stat:
    def __init__(self, text: bytes) -> None:
        head, _, tail = text.rpartition(b") ")
        fields = tail.split() + [b"0"] * 50  # Some kernels give fewer.
        self.name = head.partition(b"(")[2].decode(errors="replace")
        self.status = tail[:1].decode()  # empty if the process is gone
        self.parent, self.major_faults = int(fields[1]), int(fields[9])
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


def _folder(pid: int, thread: int) -> str:
    if IS_FOREIGN:
        return os.devnull
    return f"/proc/{pid}/task/{thread}" if thread else f"/proc/{pid}"


def _numbers_in(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def threads(pid: int) -> list[int]:
    return _numbers_in(_folder(pid, 0) + "/task")


def stat(pid: int, thread: int = 0) -> Stat:
    return Stat(read(_folder(pid, thread) + "/stat"))


def io(pid: int, thread: int = 0) -> Io:
    return Io(read(_folder(pid, thread) + "/io"))


def wakeups(pid: int, thread: int = 0) -> int:
    """How often a thread has gone to sleep, and so has been awake."""
    tail = read(_folder(pid, thread) + "/status").partition(b"\nvoluntary_ctxt_switches:")[2]
    return int(tail.split()[0]) if tail else 0


def children(pid: int) -> list[int]:
    if IS_FOREIGN:
        return _foreign_tree().get(pid, [])
    if _LISTS_CHILDREN:
        lists = (read(f"/proc/{pid}/task/{thread}/children") for thread in threads(pid))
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
    lines = read(_folder(pid, 0) + "/status").splitlines()
    masks = [each.split()[1] for each in lines if each[:6] in (b"SigCgt", b"SigIgn", b"SigBlk")]
    return any(int(mask, 16) >> (signal - 1) & 1 for mask in masks)


def name_of(pid: int) -> str:
    return f"{stat(pid).name or 'a process'} (pid {pid})"


def command_line(pid: int) -> list[str]:
    return os.fsdecode(read(f"{_folder(pid, 0)}/cmdline")).rstrip("\0 ").split("\0")


def command_of(pid: int) -> str:
    """Its name is often only `python` or `sh`, so this gives the start of its command."""
    program, *arguments = redact.words(command_line(pid))
    return f"{words.shorten(' '.join([os.path.basename(program), *arguments]), 50)} (pid {pid})"


def descriptor(pid: int, fd: int) -> str:
    """The file, pipe or socket that it stands for; empty if it is closed."""
    try:
        return os.readlink(f"{_folder(pid, 0)}/fd/{fd}")
    except OSError:
        return ""


def descriptors(pid: int) -> dict[int, str]:
    return {fd: descriptor(pid, fd) for fd in _numbers_in(_folder(pid, 0) + "/fd")}


def open_for_writing(pid: int, fd: int) -> bool:
    flags = read(f"/proc/{pid}/fdinfo/{fd}").partition(b"flags:")[2].split()
    return bool(flags and int(flags[0], 8) & (os.O_WRONLY | os.O_RDWR))


def lock_holder(pid: int, fd: int) -> int:
    """The pid that has a lock on the file for which a process waits; 0 if it is not shown."""
    rows = [line.split() for line in read("/proc/locks").splitlines()]
    inode = read(f"/proc/{pid}/fdinfo/{fd}").partition(b"\nino:")[2].split()[:1]
    files = {row[6] for row in rows if row[1] == b"->" and row[5] == b"%d" % pid}
    files = {file for file in files if file.split(b":")[-1:] == inode} or files
    return next((max(0, int(row[4])) for row in rows if row[1] != b"->" and row[5] in files), 0)


def _cgroups(controller: str) -> list[str]:
    """Our cgroup's folder and those above it. A container may see only its own, as the top."""
    rows = (line.split(":", 2) for line in os.fsdecode(read("/proc/self/cgroup")).splitlines())
    ours = [(names, path) for _, names, path in rows if not names or controller in names.split(",")]
    roots = [(f"/sys/fs/cgroup{'/' + controller if names else ''}", path) for names, path in ours]
    paths = ((root, PurePath(path)) for root, path in roots)
    return [f"{root}{each}".rstrip("/") for root, path in paths for each in (path, *path.parents)]


def cpu_quota() -> int:
    """In whole CPUs; 0 if there is none."""
    for folder in _cgroups("cpu"):
        older = (f"{folder}/cpu.cfs_quota_us", f"{folder}/cpu.cfs_period_us")
        limit = read(f"{folder}/cpu.max").split() or b" ".join(map(read, older)).split()
        if len(limit) == 2 and all(each.isdigit() and int(each) for each in limit):
            return max(1, int(limit[0]) // int(limit[1]))
    return 0


def _least(controller: str, *names: str) -> int:
    """Of the limits on our cgroup and those above it; 0 if there is none."""
    limits = (read(f"{folder}/{name}").strip() for folder in _cgroups(controller) for name in names)
    return min(map(int, filter(bytes.isdigit, limits)), default=0)


def most_tasks() -> int:
    return _least("pids", "pids.max")


def memory_limit() -> int:
    return _least("memory", "memory.max", "memory.limit_in_bytes")


@functools.cache
def _oom_counter() -> str:
    names = ("memory.events", "memory.oom_control")
    files = (f"{folder}/{name}" for folder in _cgroups("memory") for name in names)
    return next((file for file in files if b"oom_kill " in read(file)), "")


def oom_kills() -> int:
    """How many processes the kernel has killed for memory, in our cgroup."""
    return int((read(_oom_counter()).partition(b"oom_kill ")[2].split() or [b"0"])[0])
