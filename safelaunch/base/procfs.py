"""Read the state of processes from /proc, and resource limits from cgroups.

psutil is not used for this because it gives neither a thread's I/O nor its system call. A process
may exit at any moment, so an unreadable file gives an empty or zero result, and not an error.
"""

from __future__ import annotations

import os
import re
import sys
from functools import cache
from pathlib import PurePath

from . import redact
from .words import shorten

# True in a pid namespace that has kept the host's /proc, where our pids name other processes.
IS_FOREIGN = (
    os.path.islink("/proc/self") and os.path.realpath("/proc/self") != f"/proc/{os.getpid()}"
)
AVAILABLE = sys.platform == "linux" and not IS_FOREIGN
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_KERNEL_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
_HOSTS_PID_NAMESPACE = "pid:[4026531836]"  # The kernel fixes the inode number of the first one.
_STAT_FIELDS = 50  # in /proc/PID/stat, after the pid and the name
_IO_FIELDS = 6  # of /proc/PID/io, as far as `Io` reads it
_COMMAND_WIDTH = 50


class Stat:
    """The fields of /proc/PID/stat that we use. proc(5) numbers each 3 higher than its index."""

    def __init__(self, text: bytes) -> None:
        head, _, tail = text.rpartition(b") ")
        fields = tail.split() + [b"0"] * _STAT_FIELDS  # Some kernels give fewer fields.
        self.name = head.partition(b"(")[2].decode(errors="replace")
        self.status = tail[:1].decode()  # a letter such as R, S, D or Z; empty if it is gone
        self.parent = int(fields[1])
        self.major_faults = int(fields[9])
        self.cpu = (int(fields[11]) + int(fields[12])) / _TICKS_PER_SECOND  # seconds, user + system
        # The CPU seconds of the children that it has reaped.
        self.children_cpu = (int(fields[13]) + int(fields[14])) / _TICKS_PER_SECOND
        self.started = int(fields[19]) / _TICKS_PER_SECOND  # seconds after the boot
        self.resident = int(fields[21]) * _PAGE_BYTES  # bytes of memory
        self.ignored = int(fields[30])  # a mask with a bit for each signal that it ignores
        # The addresses at which its command line starts and ends in its memory.
        self.arguments = int(fields[45]), int(fields[46])
        self.exit_status = int(fields[49])  # of a zombie


class Io:
    """The byte counters of /proc/PID/io. All are 0 if that file could not be read."""

    def __init__(self, text: bytes) -> None:
        values = [int(value) for value in text.split()[1::2]]  # Each line is `name: value`.
        padded = values + [0] * _IO_FIELDS
        rchar, wchar, _syscr, _syscw, read_bytes, write_bytes = padded[:_IO_FIELDS]
        self.is_known = bool(text)
        self.read = rchar
        self.written = wchar
        # Bytes to and from storage. Unlike the others, this count rises during one long call.
        self.storage = read_bytes + write_bytes
        self.total = self.read + self.written + self.storage


def read(path: str) -> bytes:
    """Return a file's contents, or b"" if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def _folder(pid: int, thread: int = 0) -> str:
    """Return the /proc folder of a process or thread. Return /dev/null if /proc is foreign."""
    if IS_FOREIGN:
        return os.devnull
    return f"/proc/{pid}/task/{thread}" if thread else f"/proc/{pid}"


def _file(pid: int, name: str, thread: int = 0) -> bytes:
    """Return the contents of a file in the /proc folder of a process or thread."""
    return read(f"{_folder(pid, thread)}/{name}")


def _number_after(label: bytes, text: bytes) -> int:
    """Return the number that follows the label in the text, or 0 if there is none."""
    _, _, rest = text.partition(label)
    words = rest.split()
    return int(words[0]) if words else 0


def _numbers_in(folder: str) -> list[int]:
    """Return the names in a folder that are numbers, such as thread ids or descriptors."""
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def threads(pid: int) -> list[int]:
    """Return the ids of a process's threads."""
    return _numbers_in(_folder(pid) + "/task")


def stat(pid: int, thread: int = 0) -> Stat:
    """Return the state of a process, or of one of its threads."""
    return Stat(_file(pid, "stat", thread))


def io(pid: int, thread: int = 0) -> Io:
    """Return the byte counters of a process, or of one of its threads."""
    return Io(_file(pid, "io", thread))


def wakeups(pid: int, thread: int = 0) -> int:
    """Return how many times a thread has gone to sleep. A rise shows that it has been awake."""
    return _number_after(b"\nvoluntary_ctxt_switches:", _file(pid, "status", thread))


def children(pid: int) -> list[int]:
    """Return the pids of a process's direct children."""
    if IS_FOREIGN:
        return _foreign_tree().get(pid, [])
    if _KERNEL_LISTS_CHILDREN:
        lists = (_file(pid, "children", thread) for thread in threads(pid))
        return [int(child) for text in lists for child in text.split()]
    import psutil  # This import is slow, and Linux seldom needs it.

    try:
        return [child.pid for child in psutil.Process(pid).children()]
    except psutil.Error:
        return []


def _foreign_tree() -> dict[int, list[int]]:
    """Return the children of this process and of each descendant, when /proc is foreign.

    /proc then names processes by the host's pids. The result uses the pids of our own namespace.
    """
    our_depth = len(_pids_by_namespace("self")) - 1
    tree: dict[int, list[int]] = {}
    to_visit = [("self", os.getpid())]  # each one's name in /proc, and its pid in our namespace
    for name, pid in to_visit:
        tree[pid] = []
        for child_name in _foreign_children(name):
            if child_pids := _pids_by_namespace(child_name):
                child_pid = int(child_pids[our_depth])
                tree[pid].append(child_pid)
                to_visit.append((child_name, child_pid))
    return tree


def _foreign_children(name: str) -> list[str]:
    """Return the names in /proc of the children of the process at /proc/NAME."""
    tasks = _numbers_in(f"/proc/{name}/task")
    return b" ".join(read(f"/proc/{name}/task/{task}/children") for task in tasks).decode().split()


def _pids_by_namespace(name: str) -> list[bytes]:
    """Return the pids of the process at /proc/NAME in each of its namespaces, outermost first."""
    _, _, rest = read(f"/proc/{name}/status").partition(b"NSpid:")
    line, _, _ = rest.partition(b"\n")
    return line.split()


def descendants(pid: int, except_below: frozenset[int] = frozenset()) -> list[int]:
    """Return all processes below `pid`, with parents before their children.

    The pids in `except_below` are left out, and so is everything below them.
    """
    found = [pid]
    for parent in found:
        found += [child for child in children(parent) if child not in except_below]
    return found[1:]


def ancestors(pid: int) -> list[int]:
    """Return a process's parent, its grandparent and so on, or [] if the process is gone."""
    found: list[int] = []
    parent = stat(pid).parent
    while parent and parent not in found:
        found.append(parent)
        parent = stat(parent).parent
    return found


def abstract_sockets(prefix: str) -> list[str]:
    """Return the names of the abstract Unix sockets that start with the prefix.

    Running safelaunch processes bind such sockets, so this is how they are found on a host.
    """
    table = os.fsdecode(read("/proc/net/unix"))
    return sorted(set(re.findall(rf" @({re.escape(prefix)}\S*)", table)))


def is_alive(pid: int) -> bool:
    """Return whether a process is still running. Without /proc, a zombie counts as running."""
    if AVAILABLE:
        status = stat(pid).status
        if status == "Z":
            # A process also shows as a zombie if its main thread has exited while others still run.
            return len(threads(pid)) > 1
        return status not in ("", "X")
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def handles(pid: int, signal: int) -> bool:
    """Return whether a process catches, blocks or ignores a signal, and so will not die of it.

    This is checked before sending a signal that could kill a rank, as while it is saving.
    """
    masks = re.findall(rb"Sig(?:Cgt|Ign|Blk):\s*(\w+)", _file(pid, "status"))
    return any(int(mask, 16) & (1 << (signal - 1)) for mask in masks)


def is_python(pid: int) -> bool:
    """Return whether the name of a process's executable starts with `python`.

    This tells the Python that runs a script from a wrapper, such as a shell, without a probe.
    """
    try:
        return os.path.basename(os.readlink(f"{_folder(pid)}/exe")).startswith("python")
    except OSError:
        return False


def name_of(pid: int) -> str:
    """Return a process's name for a message, such as `python (pid 123)`."""
    return f"{stat(pid).name or 'a process'} (pid {pid})"


def command_line(pid: int) -> list[str]:
    return os.fsdecode(_file(pid, "cmdline")).rstrip("\0 ").split("\0")


def environ(pid: int) -> dict[str, str]:
    """Return the environment with which a process was started, without its later changes."""
    return dict(re.findall("([^\0=]+)=([^\0]*)", os.fsdecode(_file(pid, "environ"))))


def describe_command(pid: int) -> str:
    """Return the start of a process's command line and its pid, with secrets hidden.

    This says more than `name_of`, which often gives only `python` or `sh`.
    """
    program, *arguments = redact.words(command_line(pid))
    command = " ".join([os.path.basename(program), *arguments])
    return f"{shorten(command, _COMMAND_WIDTH)} (pid {pid})"


def descriptor(pid: int, fd: int) -> str:
    """Return the file, pipe or socket that a descriptor refers to, or "" if it is closed."""
    try:
        return os.readlink(f"{_folder(pid)}/fd/{fd}")
    except OSError:
        return ""


def descriptors(pid: int) -> dict[int, str]:
    """Return what each of a process's open descriptors refers to."""
    return {fd: descriptor(pid, fd) for fd in _numbers_in(_folder(pid) + "/fd")}


def lock_holder(pid: int) -> int:
    """Return the pid that holds the file lock for which `pid` waits, or 0 if it is not shown.

    A report on a rank that is stuck at a lock can then name the process that blocks it.
    """
    # /proc/locks has a numbered line for each held lock. Each waiter follows on a line with the
    # same number and `->`.
    waits = rb"(?ms)^(\d+): \w+ +\w+ +\w+ +(\d+) .*?^\1: +-> \w+ +\w+ +\w+ +%d " % pid
    found = re.search(waits, read("/proc/locks"))
    return int(found[2]) if found else 0


def _cgroups(controller: str) -> list[str]:
    """Return the folder of our cgroup for a controller, and then the folders of its ancestors.

    Some of them may not exist: a container may see only its own cgroup, mounted as the top one.
    """
    row = rf"(?m)^\d+:(?:[^:]*\b({controller})\b[^:]*)?:(.*)"  # cgroup v2 names no controller.
    folders = []
    for name, path in re.findall(row, os.fsdecode(read("/proc/self/cgroup"))):
        for cgroup in (path, *PurePath(path).parents):
            folders.append(os.path.normpath(f"/sys/fs/cgroup/{name}{cgroup}"))
    return folders


def cpu_quota() -> int:
    """Return the nearest CPU quota on our cgroup or above it, in whole CPUs, or 0 for none.

    A container may see more CPUs than it can use, so this caps the count that its ranks share.
    """
    for folder in _cgroups("cpu"):
        # cgroup v2 has the quota and its period in the first file, and v1 in the other two.
        names = ("max", "cfs_quota_us", "cfs_period_us")
        text = b"".join(read(f"{folder}/cpu.{name}") for name in names)
        if limit := re.match(rb"([1-9]\d*)\s+([1-9]\d*)", text):
            quota, period = map(int, limit.groups())
            return max(1, quota // period)
    return 0


def _lowest_limit(controller: str, *names: str) -> int:
    """Return the lowest number in the named files of our cgroup and its ancestors, or 0."""
    limits = (read(f"{folder}/{name}").strip() for folder in _cgroups(controller) for name in names)
    return min(map(int, filter(bytes.isdigit, limits)), default=0)


def most_tasks() -> int:
    """Return our cgroup's limit on processes and threads, or 0 if there is none.

    Under a low limit, a thread of ours in each worker process might use up what the job needs.
    """
    return _lowest_limit("pids", "pids.max")


def memory_limit() -> int:
    """Return our cgroup's limit on memory in bytes, or 0 if there is none.

    A report gives it when the job may have run out of memory.
    """
    return _lowest_limit("memory", "memory.max", "memory.limit_in_bytes")


@cache
def _oom_counter() -> str:
    """Return the path of the nearest cgroup file that counts out-of-memory kills, if any."""
    names = ("memory.events", "memory.oom_control")
    files = (f"{folder}/{name}" for folder in _cgroups("memory") for name in names)
    return next((file for file in files if b"oom_kill " in read(file)), "")


def oom_kills() -> int:
    """Return how many processes in our cgroup the kernel has killed for lack of memory.

    A rise just before a rank dies suggests that it was killed for that reason.
    """
    return _number_after(b"oom_kill ", read(_oom_counter()))


def has_the_hosts_pids() -> bool:
    """Return whether we are in the host's pid namespace, and not in a container's.

    In a container, the pids that the GPU driver lists may be the host's, and not match ours.
    """
    try:
        return os.readlink("/proc/self/ns/pid") == _HOSTS_PID_NAMESPACE
    except OSError:
        return False
