"""Who holds a GPU's memory, in words."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence

from ..base import procfs, words
from ..base.procfs import command_of
from ..base.words import ranks_that
from ..model import GpuReading

_LEAST_HELD = 500 << 20  # A desktop or a monitor holds less.


def _rank_of(pid: int, ranks: dict[int, int], run_id: str) -> int | None:
    """Other supervisors' ranks are known by their variables; -1 is another process of the job."""
    variables = procfs.environ(pid)
    if pid in ranks or variables.get("SAFELAUNCH_RUN_ID") != run_id:
        return ranks.get(pid)
    return int(rank) if (rank := variables.get("RANK", "")).isdecimal() else -1


def _stranger(pid: int) -> str:
    try:
        owner = os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return f"pid {pid}, outside this container,"
    if owner == os.geteuid():
        return f"{command_of(pid)}, yours but not of this job,"
    return f"{procfs.name_of(pid)}, of {words.user(owner)},"


def at_launch(readings: Sequence[GpuReading], ranks: dict[int, int], run_id: str) -> list[str]:
    return [
        f"GPU {gpu.number} is in use already: {_stranger(pid)} holds {words.size(held)}"
        for gpu in readings
        for pid, held in zip(gpu.pids, gpu.held)
        if held >= _LEAST_HELD and _rank_of(pid, ranks, run_id) is None
    ]


def of(gpu: GpuReading, ranks: dict[int, int], run_id: str) -> list[str]:
    ours = Counter[int]()
    parts = []
    for pid, held in sorted(zip(gpu.pids, gpu.held), key=lambda each: -each[1]):
        if (rank := _rank_of(pid, ranks, run_id)) is None:
            parts.append(f"{_stranger(pid)} holds {words.size(held)}")
        else:
            ours[rank] += held
    numbers = [rank for rank in ours if rank >= 0]
    who = ranks_that(numbers, "holds", "hold") if numbers else "this job holds"
    parts += [f"{who} {words.size(sum(ours.values()))}"] if ours else []
    lines = [f"on GPU {gpu.number}, {'; '.join(parts)}"]
    if gpu.number == 0 and len(numbers) > 1:
        fix = "call torch.cuda.set_device(LOCAL_RANK) first, and load with map_location='cpu'"
        lines.append(
            f"{words.ranks(numbers)} each have a context on GPU 0. Unless that is meant, {fix}"
        )
    return lines
