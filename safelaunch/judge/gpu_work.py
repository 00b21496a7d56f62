"""Decide from NVML's readings whether a rank's GPU is doing work. observe/gpu_source.py calls this.

GPU work is a sign of life, which keeps a job from being ended as hung. The absence of GPU work
proves nothing by itself. Utilization alone cannot tell the two apart, because an NCCL kernel that
waits for a peer keeps the GPU 100% busy.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ..model import Gpu, GpuReading

# These four are percentages of the last second.
_LEAST_BUSY = 5
_LEAST_MEMORY = 3
_ALWAYS_BUSY = 95
_MOST_FOR_A_DESKTOP = 50  # At idle clocks, merely drawing the screen can show 14%.
_WORKING_POWER = 0.85  # of the limit; a T4 that only waits has been seen to draw 0.59


def state_of(readings: Sequence[GpuReading]) -> Gpu:
    """Return the combined state of the GPUs that one rank may be using."""
    if any(map(_works, readings)):
        return Gpu.WORKS
    if not readings or any(reading.busy is None for reading in readings):
        return Gpu.UNSEEN
    if any((reading.busy or 0) >= _ALWAYS_BUSY for reading in readings):
        return Gpu.SPINS
    return Gpu.IDLE


def _works(reading: GpuReading) -> bool:
    """Return whether a GPU is computing, as opposed to being idle or spinning in a wait.

    Memory traffic is the main sign. Work that fits in the cache causes none, but it either draws
    much power or leaves gaps between kernels.
    """
    if reading.busy is None or (reading.is_idling and reading.busy < _MOST_FOR_A_DESKTOP):
        return False
    uses_memory = reading.memory >= _LEAST_MEMORY
    has_gaps = _LEAST_BUSY <= reading.busy < _ALWAYS_BUSY
    working_watts = _WORKING_POWER * reading.most_watts  # 0 if the power limit is unknown
    draws_power = reading.busy > 0 and working_watts > 0 and reading.watts > working_watts
    return uses_memory or has_gaps or draws_power


def used_by(readings: Sequence[GpuReading], pids: Collection[int]) -> list[GpuReading]:
    """Return the GPUs on which NVML lists any of these processes."""
    return [each for each in readings if any(pid in pids for pid in each.pids)]


def unclaimed(
    readings: Sequence[GpuReading], visible: Sequence[str], ours: Collection[int]
) -> list[GpuReading]:
    """Return the GPUs that may belong to a rank that NVML does not list.

    NVML does not list a rank that has died or that runs in a container. The candidates are the GPUs
    that list none of the pids in `ours`, narrowed to the names in `visible` if there are any.
    """
    left = [each for each in readings if not used_by([each], ours)]
    return [each for each in left if is_named(each, visible)] if visible else left


def is_named(reading: GpuReading, names: Sequence[str]) -> bool:
    """Return whether a GPU is among those that CUDA_VISIBLE_DEVICES would pick by these names."""
    return any(name == str(reading.number) or reading.uuid.startswith(name) for name in names)


def belongs_to_another_job(
    reading: GpuReading, at_launch: GpuReading | None, is_chosen: bool, can_match_pids: bool
) -> bool:
    """Return whether a GPU that lists none of our processes shows only another job's work.

    In a container, NVML lists our processes under the host's pids, or not at all. Then we go by
    what was there at launch, and by whether the GPU is one of those chosen for the ranks.
    """
    if at_launch and reading.pids and set(reading.pids) <= set(at_launch.pids):
        return True
    if is_chosen:
        return False
    return bool((can_match_pids and reading.pids) or (at_launch and _works(at_launch)))
