"""Find and classify a GPU's faults in NVML's readings.

An Xid is the NVIDIA driver's number for an error event. observe/gpu_source.py looks for a fault
behind each rank, and explain/ and report/ ask here what kind of fault it is.
"""

from __future__ import annotations

from collections.abc import Sequence

from .gpus import GpuFault, GpuReading

# These follow NVIDIA's Xid catalogue of October 2025. A report mentions any other Xid, but does
# not take it for the cause.
_HARDWARE_XIDS = (46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158)
_PROGRAM_XIDS = (11, 13, 25, 31, 32, 69, 80)  # caused by the program that uses the GPU
# This Xid may be the fault of either. The catalogue says to reset the GPU, while NVIDIA's device
# plugin ignores it.
_AMBIGUOUS_XID = 109


def fault_of(readings: Sequence[GpuReading], seconds: float) -> GpuFault | None:
    """Return the most serious fault of those GPUs, or None if they have none.

    An Xid or ECC error counts only if it came within the last `seconds`, since the job has
    survived any older one.
    """
    faults = []
    for gpu in readings:
        ecc_errors = gpu.ecc_errors if gpu.ecc_age <= seconds else 0
        recent_xids = [xid for xid, age in gpu.xids if age <= seconds]
        for xid in recent_xids or [0]:  # A GPU can be faulty without any Xid.
            fault = GpuFault(gpu.number, gpu.uuid, xid, ecc_errors, gpu.is_lost)
            if xid or is_hardware_fault(fault):
                faults.append(fault)
    return max(faults, key=_seriousness, default=None)


def _seriousness(fault: GpuFault) -> tuple[bool, bool, bool]:
    """Return a sort key that is highest for the fault that best explains a failure."""
    return fault.xid in _HARDWARE_XIDS, is_hardware_fault(fault), stops_a_job(fault)


def is_hardware_fault(fault: GpuFault | None) -> bool:
    """Return whether the fault lies with the GPU or its host, and not with the program."""
    return bool(fault and (fault.is_lost or fault.ecc_errors or fault.xid in _HARDWARE_XIDS))


def stops_a_job(fault: GpuFault | None) -> bool:
    """Return whether the fault can explain a stalled job, whatever has caused it."""
    if not fault:
        return False
    return is_hardware_fault(fault) or fault.xid in (*_PROGRAM_XIDS, _AMBIGUOUS_XID)
