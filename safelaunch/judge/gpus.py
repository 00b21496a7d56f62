"""What a GPU's readings say of its rank. Work is evidence; the lack of it proves nothing alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from ..model import Awaited, Condition, Evidence, Gpu, GpuFault, GpuReading, Rank
from ..model.states import SPINNING, WAITING
from . import stacks

# Percentages. A desktop on the same GPU stays below the first two.
_LEAST_BUSY, _LEAST_MEMORY, _ALWAYS_BUSY = 5, 3, 95
_WORKING_POWER = 0.6  # of the limit; a kernel that waits is reported to draw a quarter to a half
_PROGRAMS_XIDS = (13, 31, 43, 45, 68, 109)  # NVIDIA's catalogue puts these down to the program.
_HARMLESS_XIDS = (63, 92)  # They report errors that the GPU has corrected.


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


def fault_of(readings: Sequence[GpuReading], seconds: float) -> GpuFault | None:
    """An Xid counts only if it came within those seconds: the job has survived any other."""
    for each in readings:
        xids = [xid for xid, age in each.xids if age <= seconds and xid not in _HARMLESS_XIDS]
        xid = min(xids, key=lambda xid: xid in _PROGRAMS_XIDS, default=0)
        if xid or each.ecc_errors or each.is_lost:
            return GpuFault(each.number, each.uuid, xid, each.ecc_errors, each.is_lost)
    return None


def is_hardwares(fault: GpuFault) -> bool:
    return fault.is_lost or bool(fault.ecc_errors) or fault.xid not in _PROGRAMS_XIDS


def may_be_in_its_driver(condition: Condition) -> bool:
    return any(wait.kind in (Awaited.NATIVE, Awaited.FILES) for wait in condition.waits[:1])


def with_unrecorded_waits(evidence: Evidence) -> Evidence:
    """With neither a recorder nor NVML, only the counters show that a spinning rank waits."""
    if not any(map(_may_wait_unseen, evidence.having(SPINNING))):
        return evidence
    counts: dict[object, set[int]] = defaultdict(set)
    blocked: dict[object, set[int]] = defaultdict(set)  # the counts of those in a collective
    for rank in evidence.live:
        inside = rank.condition.inside
        for group in rank.condition.groups:
            counts[group[:2]].add(group.calls)
            if inside and inside not in stacks.POINT_TO_POINT:
                blocked[group[:2]].add(group.calls)

    def settle(rank: Rank) -> Rank:
        groups = rank.condition.groups
        if rank.state != SPINNING or not _may_wait_unseen(rank):
            return rank
        is_ahead = any(group.calls > min(counts[group[:2]]) for group in groups)
        is_level = all(group.calls == max(counts[group[:2]]) for group in groups)
        shares_a_call = is_level and any(group.calls in blocked[group[:2]] for group in groups)
        if not (is_ahead or shares_a_call):
            return rank
        condition = rank.condition._replace(state=WAITING, inside=stacks.LATER_CALL, is_open=True)
        return rank._replace(condition=condition, active=rank.progressed)

    return evidence._replace(ranks=tuple(map(settle, evidence.ranks)))


def _may_wait_unseen(rank: Rank) -> bool:
    condition = rank.condition
    return condition.may_await_gpu and bool(condition.groups) and condition.gpu is Gpu.UNSEEN
