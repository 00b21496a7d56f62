"""Check the host for whatever a failed rank seems to have lacked, and describe what is found.

The rank's error decides which checks run: GPU memory, host memory, /dev/shm, disk space or a port.
Each finding is a sentence for a "seen" line of the report. The checks may block, so the observer
runs them in a thread.

The roster lists which of this supervisor's processes are ranks.
"""

from __future__ import annotations

import os
import re
import resource
import shutil
import signal
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from ..base import procfs, timings, words
from ..base.blocking import each_within
from ..base.procfs import memory_limit
from ..model import Error
from ..process.children import job_pids
from ..rendezvous import network
from . import gpu_holders
from .roster import LocalRank, Roster

# Patterns for an error's "Type: text".
_NO_GPU_MEMORY = r"(CUDA|HIP).* out of memory"
_NO_MEMORY = r"^MemoryError|Cannot allocate memory|can't allocate memory|signal: Killed"
_NO_LOCKED_MEMORY = r"ibv_(reg_mr|create_[cq][qp])"
# The words "shared memory" are not enough, since Triton and CUDA use them for the GPU's.
_NO_SHARED_MEMORY = r"Bus error|/dev/shm|\(shm\)|shared memory (object|segment)|file </torch_"
_NO_SPACE = r"No space left|quota exceeded|failed writing file|unexpected pos|iostream error"
_PORT_IN_USE = r"(?i)address already in use"
# A port number, as in "port: 29500", "('host', 29500)" or a final "host:29500".
_PORT = r"(?:port:? |, (?=[0-9]+\))|:(?=[0-9]+$))([0-9]+)"

_NEARLY_FULL = 0.01  # A file system counts as full if less than this share of it is free.
_LARGEST_PROCESSES_SHOWN = 4
_STDERR_BYTES_READ = 1 << 20  # from the end of the job's standard error
_LONGEST_ABORT_MESSAGE = 300  # characters

ABORTED = "it was aborted by a C++ exception:"


def findings(
    roster: Roster, rank: LocalRank, error: Error | None, run_id: str, output: bytes
) -> tuple[str, ...]:
    """Return sentences on why the rank failed. `output` is the end of its log, if we keep one."""
    with suppress(OSError):
        found = list(_check_the_host(roster, rank, error, run_id))
        has_exception = error and error.type
        if rank.code == -signal.SIGABRT and not has_exception:
            if reason := _reason_for_abort(rank.number, output):
                found.append(f"{ABORTED} {reason}")
        return tuple(found)
    return ()


def _reason_for_abort(rank: int, output: bytes) -> str:
    """Return the message of the C++ exception that aborted a rank, as the C++ runtime printed it.

    With no log of the rank's own, the job's standard error is read if it is a file. Other ranks
    write there too, so the message must then name this rank, as those of NCCL's watchdog do.
    """
    if output:
        messages = re.findall(rb"(?m)^ *what\(\): +(.*)", output)
    else:
        messages = re.findall(rb"what\(\): +(\[[^]]*Rank %d\].*)" % rank, _end_of_stderr())
    if not messages:
        return ""
    return words.shorten(messages[-1].decode(errors="replace"), _LONGEST_ABORT_MESSAGE)


def _end_of_stderr() -> bytes:
    """Return the end of our standard error, or nothing if that is not a regular file."""
    if not stat.S_ISREG(os.fstat(2).st_mode):
        return b""
    with open("/proc/self/fd/2", "rb") as file:
        file.seek(max(0, os.fstat(2).st_size - _STDERR_BYTES_READ))
        return file.read(_STDERR_BYTES_READ)


def _check_the_host(
    roster: Roster, rank: LocalRank, error: Error | None, run_id: str
) -> Iterator[str]:
    """Run each check that the rank's error or exit calls for, and yield what it finds."""
    text = error.label if error else ""
    probe = rank.probe_state
    worker_signal = probe.child_signal if re.search("worker|Pool", text) else 0
    if worker_signal:
        yield f"its worker was killed by {words.signal_name(worker_signal)}"

    if re.search(_NO_GPU_MEMORY, text):
        rank_by_pid = roster.numbers_by_pid()
        for gpu in rank.gpus:
            yield from gpu_holders.describe(gpu, rank_by_pid, run_id)

    if re.search(_NO_LOCKED_MEMORY, text):
        yield _describe_locked_memory()
    elif rank.oom or worker_signal == signal.SIGKILL or re.search(_NO_MEMORY, text):
        yield _describe_memory(roster)

    had_a_bus_error = worker_signal == signal.SIGBUS or rank.code == -signal.SIGBUS
    if had_a_bus_error or re.search(_NO_SHARED_MEMORY, text):
        size, free = _size_and_free_space("/dev/shm")
        yield f"/dev/shm has {size}, of which {free} is free now (in Docker, raise --shm-size)"
    elif re.search(_NO_SPACE, text):
        yield from _describe_full_file_systems()

    if re.search(_PORT_IN_USE, text):
        endpoint = probe.join.endpoint if probe.join else ""
        if match := re.search(_PORT, f"{text} {endpoint}"):
            port = match[1]
            yield f"port {port} is held by {network.describe_port_user(int(port))}"

    if error and probe.failed_read and os.path.isfile(probe.failed_read):
        length = os.path.getsize(probe.failed_read)
        yield f"the code that failed was given the file {probe.failed_read} ({length} bytes)"

    if probe.has_no_prompt and (not error or error.type in ("BdbQuit", "SystemExit")):
        yield (
            "it reached a breakpoint, and had no terminal to read from. Run from one (under Slurm, "
            "in `srun --pty bash`), or use debugpy. Piped input goes only to rank 0"
        )


def _describe_locked_memory() -> str:
    """Return a sentence on the limit on locked memory."""
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    shown = "unlimited" if soft_limit == resource.RLIM_INFINITY else words.size(soft_limit)
    return f"InfiniBand needs locked memory, and the limit on that (ulimit -l) is {shown}"


def _describe_memory(roster: Roster) -> str:
    """Return sentences on how much memory the job may use, and on its largest processes."""
    sizes = {f"rank {rank.number}": rank.resident for rank in roster.ranks}
    rank_pids = {rank.pid for rank in roster.ranks}
    for pid in job_pids():
        if pid not in rank_pids:
            sizes[procfs.name_of(pid)] = procfs.stat(pid).resident
    largest = sorted(sizes, key=lambda name: sizes[name], reverse=True)[:_LARGEST_PROCESSES_SHOWN]
    in_use = ", ".join(f"{name} had {words.size(sizes[name])}" for name in largest)

    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = memory_limit()
    if 0 < limit < host_memory:
        available = f"the job's limit is {words.size(limit)}"
    else:
        available = f"the host has {words.size(host_memory)}"
    return f"memory may have run out: {available}. When last seen, {in_use}"


def _describe_full_file_systems() -> Iterator[str]:
    """Yield a sentence for each writable file system that is out of space or of inodes."""
    mount_table = os.fsdecode(procfs.read("/proc/mounts"))
    mounts = sorted(set(re.findall(r"(?m)^\S+ (\S+) \S+ rw", mount_table)))
    # A hung mount never answers, so each is asked with a timeout.
    usages = each_within(timings.FILE_ANSWERS, [partial(os.statvfs, mount) for mount in mounts])
    for mount, usage in zip(mounts, usages):
        if not usage:
            continue
        if usage.f_bavail < usage.f_blocks * _NEARLY_FULL:
            size, free = _size_and_free_space(mount)
            yield f"{mount} is full: {free} of {size} is free"
        elif usage.f_files and not usage.f_favail:
            yield f"{mount} has no room for another file: its inodes are used up"


def _size_and_free_space(path: str) -> tuple[str, str]:
    """Return the total size and the free space of a file system, in words."""
    usage = shutil.disk_usage(path)
    return words.size(usage.total), words.size(usage.free)
