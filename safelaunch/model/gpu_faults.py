"""A GPU's faults, as NVML tells them."""

from __future__ import annotations

from collections.abc import Sequence

from .gpus import GpuFault, GpuReading

# By NVIDIA's Xid catalogue of October 2025. Any other Xid is mentioned, and explains nothing.
_HOSTS_XIDS = (46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158)
_PROGRAMS_XIDS = (11, 13, 25, 31, 32, 69, 80)
EITHERS_XID = 109  # The catalogue says to reset the GPU, and NVIDIA's device plugin ignores it.


def fault_of(readings: Sequence[GpuReading], seconds: float) -> GpuFault | None:
    """An event counts only if it came within those seconds: the job has survived any other."""
    found = [
        GpuFault(
            gpu.number, gpu.uuid, xid, gpu.ecc_errors if gpu.ecc_age <= seconds else 0, gpu.is_lost
        )
        for gpu in readings
        for xid in [xid for xid, age in gpu.xids if age <= seconds] or [0]
    ]
    return max(
        (fault for fault in found if fault.xid or is_hardware_fault(fault)),
        key=lambda fault: (fault.xid in _HOSTS_XIDS, is_hardware_fault(fault), stops_a_job(fault)),
        default=None,
    )


def is_hardware_fault(fault: GpuFault | None) -> bool:
    return bool(fault and (fault.is_lost or fault.ecc_errors or fault.xid in _HOSTS_XIDS))


def stops_a_job(fault: GpuFault | None) -> bool:
    return is_hardware_fault(fault) or bool(fault and fault.xid in (*_PROGRAMS_XIDS, EITHERS_XID))
