"""A GPU's faults, as NVML tells them."""

from __future__ import annotations

from collections.abc import Sequence

from ..model import GpuFault, GpuReading

_PROGRAMS_XIDS = (13, 31, 43, 45, 68, 109)  # NVIDIA's catalogue puts these down to the program.
_HARMLESS_XIDS = (63, 92)  # They report errors that the GPU has corrected.


def fault_of(readings: Sequence[GpuReading], seconds: float) -> GpuFault | None:
    """An Xid counts only if it came within those seconds: the job has survived any other."""
    for each in readings:
        xids = [xid for xid, age in each.xids if age <= seconds and xid not in _HARMLESS_XIDS]
        xid = min(xids, key=lambda xid: xid in _PROGRAMS_XIDS, default=0)
        if xid or each.ecc_errors or each.is_lost:
            return GpuFault(each.number, each.uuid, xid, each.ecc_errors, each.is_lost)
    return None


def is_hardwares(fault: GpuFault | None) -> bool:
    return bool(fault and (fault.is_lost or fault.ecc_errors or fault.xid not in _PROGRAMS_XIDS))
