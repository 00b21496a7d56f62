"""Whether a GPU shows work. That is a sign of life, and the lack of it shows nothing."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ..model import Gpu, GpuReading

# Percentages. A desktop on the same GPU stays below the first two.
_LEAST_BUSY, _LEAST_MEMORY, _ALWAYS_BUSY = 5, 3, 95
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
    if reading.busy is None:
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
    named = [g for g in left if any(n == str(g.number) or g.uuid.startswith(n) for n in visible)]
    return named if visible else left
