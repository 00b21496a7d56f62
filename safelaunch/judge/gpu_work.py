"""Whether a GPU shows work. That is a sign of life, and the lack of it shows nothing."""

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
    """Of the GPUs that one rank may use."""
    if any(map(_works, readings)):
        return Gpu.WORKS
    if not readings or any(each.busy is None for each in readings):
        return Gpu.UNSEEN
    return Gpu.SPINS if any((each.busy or 0) >= _ALWAYS_BUSY for each in readings) else Gpu.IDLE


def _works(reading: GpuReading) -> bool:
    """Work that fits in the cache touches no memory, but draws power or has gaps."""
    if reading.busy is None or (reading.is_idling and reading.busy < _MOST_FOR_A_DESKTOP):
        return False
    is_hot = reading.busy > 0 and reading.watts > _WORKING_POWER * reading.most_watts > 0
    return reading.memory >= _LEAST_MEMORY or _LEAST_BUSY <= reading.busy < _ALWAYS_BUSY or is_hot


def used_by(readings: Sequence[GpuReading], pids: Collection[int]) -> list[GpuReading]:
    return [each for each in readings if any(pid in pids for pid in each.pids)]


def unclaimed(
    readings: Sequence[GpuReading], visible: Sequence[str], ours: Collection[int]
) -> list[GpuReading]:
    """The candidates for a rank that NVML does not list, since it has died or is in a container."""
    left = [each for each in readings if not used_by([each], ours)]
    return [each for each in left if is_named(each, visible)] if visible else left


def is_named(reading: GpuReading, names: Sequence[str]) -> bool:
    """Return whether a GPU is among those that CUDA_VISIBLE_DEVICES would pick by these names."""
    return any(name == str(reading.number) or reading.uuid.startswith(name) for name in names)


def is_a_neighbours(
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
