"""Describe in words which processes hold a GPU's memory.

gpu_source.py uses this to warn at launch, and failure_checks.py after CUDA has run out of memory.
Throughout, `rank_by_pid` has this supervisor's own ranks, and `run_id` is the job's
SAFELAUNCH_RUN_ID, by which its other processes are recognised.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence

from ..base import procfs, words
from ..base.procfs import describe_command
from ..base.words import ranks_that
from ..model import GpuReading

_LEAST_BYTES_FOR_A_WARNING = 500 << 20  # A desktop or a monitoring tool holds less.
_NOT_A_RANK = -1  # stands for a process of the job that has no rank number


def warnings_at_launch(
    readings: Sequence[GpuReading], rank_by_pid: dict[int, int], run_id: str
) -> list[str]:
    """Return a warning for each process outside the job that holds much memory on those GPUs."""
    return [
        f"GPU {gpu.number} is in use already: {_name_of_outsider(pid)} holds {words.size(held)}"
        for gpu in readings
        for pid, held in zip(gpu.pids, gpu.held)
        if held >= _LEAST_BYTES_FOR_A_WARNING and _rank_of(pid, rank_by_pid, run_id) is None
    ]


def describe(gpu: GpuReading, rank_by_pid: dict[int, int], run_id: str) -> list[str]:
    """Return a sentence on who holds the GPU's memory, and another if ranks share GPU 0."""
    held_by_rank: Counter[int] = Counter()
    holders = []
    largest_first = sorted(zip(gpu.pids, gpu.held), key=lambda holder: holder[1], reverse=True)
    for pid, held in largest_first:
        rank = _rank_of(pid, rank_by_pid, run_id)
        if rank is None:
            holders.append(f"{_name_of_outsider(pid)} holds {words.size(held)}")
        else:
            held_by_rank[rank] += held

    numbers = [rank for rank in held_by_rank if rank != _NOT_A_RANK]
    if held_by_rank:
        who_holds = ranks_that(numbers, "holds", "hold") if numbers else "this job holds"
        holders.append(f"{who_holds} {words.size(sum(held_by_rank.values()))}")

    sentences = [f"on GPU {gpu.number}, {'; '.join(holders)}"]
    if gpu.number == 0 and len(numbers) > 1:
        fix = "call torch.cuda.set_device(LOCAL_RANK) first, and load with map_location='cpu'"
        sentences.append(
            f"{words.ranks(numbers)} each have a context on GPU 0. Unless that is meant, {fix}"
        )
    return sentences


def _rank_of(pid: int, rank_by_pid: dict[int, int], run_id: str) -> int | None:
    """Return a process's rank number, or _NOT_A_RANK, or None if it is outside the job.

    The ranks of other supervisors on this host are recognised by their variables.
    """
    variables = procfs.environ(pid)
    if pid in rank_by_pid:
        return rank_by_pid[pid]
    if variables.get("SAFELAUNCH_RUN_ID") != run_id:
        return None
    rank = variables.get("RANK", "")
    return int(rank) if rank.isdecimal() else _NOT_A_RANK


def _name_of_outsider(pid: int) -> str:
    """Return words for a process outside the job and for its owner, as a sentence's subject."""
    try:
        owner = os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return f"pid {pid}, outside this container,"
    if owner == os.geteuid():
        return f"{describe_command(pid)}, yours but not part of this job,"
    return f"{procfs.name_of(pid)}, owned by {words.user(owner)},"
