"""When a rank fails for want of something, we look at that, and say what we saw. This blocks."""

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
from ..process.children import of_the_job
from ..rendezvous import network
from . import gpu_holders
from .roster import LocalRank, Roster

_NO_MEMORY = r"^MemoryError|Cannot allocate memory|can't allocate memory"
_NO_LOCKED_MEMORY = r"ibv_(reg_mr|create_[cq][qp])"
# Triton and CUDA also speak of "shared memory", and mean the GPU's.
_NO_SHARED_MEMORY = r"Bus error|/dev/shm|\(shm\)|shared memory (object|segment)|file </torch_"
_NO_SPACE = r"No space left|quota exceeded|failed writing file|unexpected pos|iostream error"
_PORT = r"(?:port:? |, (?=[0-9]+\))|:(?=[0-9]+$))([0-9]+)"
_NEARLY_FULL = 0.01
_MOST_LARGEST = 4
_SHARED_OUTPUT_READ = 1 << 20  # bytes
ABORTED = "it was aborted by a C++ exception:"


def look(
    roster: Roster, rank: LocalRank, error: Error | None, run_id: str, output: bytes
) -> tuple[str, ...]:
    """Return sentences on why the rank failed. `output` is the end of its log, if we keep one."""
    with suppress(OSError):
        found = list(_findings(roster, rank, error, run_id))
        has_only_aborted = rank.code == -signal.SIGABRT and not (error and error.type)
        if has_only_aborted and (reason := _reason_for_abort(rank.number, output)):
            found.append(f"{ABORTED} {reason}")
        return tuple(found)
    return ()


def _reason_for_abort(rank: int, output: bytes) -> str:
    """Return the message of the C++ exception that aborted a rank, as the C++ runtime printed it.

    With no log of the rank's own, the job's standard error is read if it is a file. Other ranks
    write there too, so the message must then name this rank, as those of NCCL's watchdog do.
    """
    message = rb"(?m)^ *what\(\): +(.*)" if output else rb"what\(\): +(\[[^]]*Rank %d\].*)" % rank
    if not output and stat.S_ISREG(os.fstat(2).st_mode):
        with open("/proc/self/fd/2", "rb") as file:
            file.seek(max(0, os.fstat(2).st_size - _SHARED_OUTPUT_READ))
            output = file.read(_SHARED_OUTPUT_READ)
    found = re.findall(message, output)
    return words.shorten(found[-1].decode(errors="replace"), 300) if found else ""


def _findings(roster: Roster, rank: LocalRank, error: Error | None, run_id: str) -> Iterator[str]:
    text = error.label if error else ""
    probe = rank.probe_state
    child_signal = probe.child_signal if re.search("worker|Pool", text) else 0
    if child_signal:
        yield f"its worker was killed by {words.signal_name(child_signal)}"
    if re.search("(CUDA|HIP).* out of memory", text):
        pids = {each.pid: each.number for each in roster.ranks}
        for gpu in rank.gpus:
            yield from gpu_holders.of(gpu, pids, run_id)
    if re.search(_NO_LOCKED_MEMORY, text):
        limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        shown = "unlimited" if limit == resource.RLIM_INFINITY else words.size(limit)
        yield f"InfiniBand needs locked memory, and the limit on that (ulimit -l) is {shown}"
    elif (
        rank.oom
        or child_signal == signal.SIGKILL
        or re.search(f"{_NO_MEMORY}|signal: Killed", text)
    ):
        yield _memory(roster)
    if signal.SIGBUS in (child_signal, -(rank.code or 0)) or re.search(_NO_SHARED_MEMORY, text):
        size, _, free = map(words.size, shutil.disk_usage("/dev/shm"))
        yield f"/dev/shm has {size}, of which {free} is free now (in Docker, raise --shm-size)"
    elif re.search(_NO_SPACE, text):
        yield from _full_file_systems()
    if re.search("(?i)address already in use", text):
        endpoint = probe.join.endpoint if probe.join else ""
        for port in re.findall(_PORT, f"{text} {endpoint}")[:1]:
            yield f"port {port} is held by {network.holder(int(port))}"
    if error and probe.failed_read and os.path.isfile(probe.failed_read):
        length = os.path.getsize(probe.failed_read)
        yield f"the code that failed was given the file {probe.failed_read} ({length} bytes)"
    if probe.has_no_prompt and (not error or error.type in ("BdbQuit", "SystemExit")):
        yield (
            "it reached a breakpoint, and had no terminal to read from. Run from one (under Slurm, "
            "in `srun --pty bash`), or use debugpy. Piped input goes only to rank 0"
        )


def _memory(roster: Roster) -> str:
    sizes = {f"rank {rank.number}": rank.resident for rank in roster.ranks}
    ranks = {rank.pid for rank in roster.ranks}
    others = (pid for pid in of_the_job() if pid not in ranks)
    sizes |= {procfs.name_of(pid): procfs.stat(pid).resident for pid in others}
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_MOST_LARGEST]
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = memory_limit()
    has = (
        f"the job's limit is {words.size(limit)}"
        if 0 < limit < host
        else f"the host has {words.size(host)}"
    )
    return f"of memory, {has}. When last seen, " + ", ".join(
        f"{name} had {words.size(sizes[name])}" for name in largest
    )


def _full_file_systems() -> Iterator[str]:
    mounts = sorted(
        {*re.findall(r"(?m)^\S+ (\S+) \S+ rw", os.fsdecode(procfs.read("/proc/mounts")))}
    )
    usages = each_within(timings.FILE_ANSWERS, [partial(os.statvfs, m) for m in mounts])
    for mount, usage in zip(mounts, usages):
        if usage and usage.f_bavail < usage.f_blocks * _NEARLY_FULL:
            size, _, free = map(words.size, shutil.disk_usage(mount))
            yield f"{mount} is full: {free} of {size} is free"
        elif usage and usage.f_files and not usage.f_favail:
            yield f"{mount} has no room for another file: its inodes are used up"
