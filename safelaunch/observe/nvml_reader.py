"""A small program that reads the GPUs through NVML, NVIDIA's management library.

gpu_source.py runs it as a child process, because a call into a hung driver never returns and cannot
be killed. Each line of its input lists GPU indices, or is empty for all GPUs. It answers each with
one line of JSON, which has a `model.GpuReading` for each of those GPUs.

It uses ctypes, because installing nvidia-ml-py would change what torch does in the training
environment. It runs under `python -IS`, so it can import only the standard library.
"""

from __future__ import annotations

import json
import signal
import sys
import threading
import time
from ctypes import CDLL, Structure, byref, c_uint, c_ulonglong, c_void_p, create_string_buffer

# Constants from nvml.h. Its functions return 0 for success, or else an error code.
_ERROR_TIMEOUT = 10
_ERROR_GPU_IS_LOST = 15
_EVENT_TYPE_XID = 8  # An Xid is the driver's number for an error event.
_UNCORRECTED_ERRORS = 1
_SINCE_THE_DRIVER_LOADED = 0
_SM_CLOCK = 1
_VALUE_NOT_AVAILABLE = 2**64 - 1
_UUID_BUFFER_SIZE = 96
# The bits that give the reasons for a lowered clock.
_GPU_IDLE = 0x01
_HARDWARE_SLOWDOWN = 0x08
_SOFTWARE_THERMAL_SLOWDOWN = 0x20
_HARDWARE_THERMAL_SLOWDOWN = 0x40
_POWER_BRAKE_SLOWDOWN = 0x80
_ANY_SLOWDOWN = (
    _HARDWARE_SLOWDOWN
    | _SOFTWARE_THERMAL_SLOWDOWN
    | _HARDWARE_THERMAL_SLOWDOWN
    | _POWER_BRAKE_SLOWDOWN
)

_MOST_PROCESSES = 1024  # on one GPU
_MOST_XIDS = 16  # that are kept for one GPU
_EVENT_WAIT_MS = 60_000
_SECONDS_BEFORE_RETRY = 1.0  # after a wait for events has failed


class _Process(Structure):
    """NVML's nvmlProcessInfo_v2_t."""

    _fields_ = (("pid", c_uint), ("memory", c_ulonglong), ("mig_ids", c_uint * 2))


class _Event(Structure):
    """NVML's nvmlEventData_t."""

    _fields_ = (
        ("device", c_void_p),
        ("kind", c_ulonglong),
        ("xid", c_ulonglong),
        ("mig_ids", c_uint * 2),
    )


class Device:
    """One GPU."""

    def __init__(self, nvml: CDLL, index: int) -> None:
        self.nvml = nvml
        self.index = index
        self.handle = c_void_p()  # It stays null if NVML cannot open the GPU.
        self.is_lost = False
        self.xids: list[tuple[int, float]] = []  # each with its time; `collect_xids` adds them
        nvml.nvmlDeviceGetHandleByIndex_v2(index, byref(self.handle))
        uuid = create_string_buffer(_UUID_BUFFER_SIZE)
        self._get("UUID", uuid, len(uuid))
        self.uuid = uuid.value.decode(errors="replace")
        self._ecc_errors_at_start = self._total_ecc_errors()
        self._new_ecc_errors = 0  # since this program started
        self._ecc_rose_at = time.monotonic()  # when that count was first seen

    def _get(self, name: str, *arguments: object) -> bool:
        """Call nvmlDeviceGet<name> on this GPU, and return whether it has succeeded."""
        function = getattr(self.nvml, f"nvmlDeviceGet{name}", None)  # An old driver lacks some.
        if not function or not self.handle:
            return False
        code = function(self.handle, *arguments)
        if code == _ERROR_GPU_IS_LOST:
            self.is_lost = True
        return not code

    def _total_ecc_errors(self) -> int:
        """Return the uncorrected memory errors since the driver was loaded, or 0 if not known."""
        count = c_ulonglong()
        self._get("TotalEccErrors", _UNCORRECTED_ERRORS, _SINCE_THE_DRIVER_LOADED, byref(count))
        return count.value

    def _update_ecc_errors(self) -> None:
        """Note any rise in the count of uncorrected memory errors."""
        new_errors = self._total_ecc_errors() - self._ecc_errors_at_start
        if new_errors > self._new_ecc_errors:
            self._new_ecc_errors = new_errors
            self._ecc_rose_at = time.monotonic()

    def _watts(self, name: str) -> float:
        """Return the power that nvmlDeviceGet<name> gives, or 0 if not known."""
        milliwatts = c_uint()
        self._get(name, byref(milliwatts))
        return milliwatts.value / 1000

    def _processes(self) -> list[_Process]:
        """Return the processes that have a compute context on this GPU."""
        count = c_uint(_MOST_PROCESSES)
        processes = (_Process * _MOST_PROCESSES)()
        # _v2 comes first: its entries never change, while those of _v3 have another size in early
        # R535 drivers.
        for name in ("ComputeRunningProcesses_v2", "ComputeRunningProcesses_v3"):
            if self._get(name, byref(count), processes):
                return list(processes[: count.value])
        return []

    def _clock_reasons(self) -> int:
        """Return the bits that say why the clock is lowered. Older drivers use the second name."""
        reasons = c_ulonglong()
        if not self._get("CurrentClocksEventReasons", byref(reasons)):
            self._get("CurrentClocksThrottleReasons", byref(reasons))
        return reasons.value

    def read(self) -> dict[str, object]:
        """Return the fields of a `model.GpuReading`."""
        processes = self._processes()
        clock_reasons = self._clock_reasons()
        megahertz = c_uint()
        self._get("ClockInfo", _SM_CLOCK, byref(megahertz))
        self._update_ecc_errors()
        utilization = (c_uint * 2)()
        has_utilization = self._get("UtilizationRates", utilization)
        busy_percent, memory_percent = utilization
        return {
            "number": self.index,
            "uuid": self.uuid,
            "pids": [process.pid for process in processes],
            "held": [
                process.memory if process.memory < _VALUE_NOT_AVAILABLE else 0
                for process in processes
            ],
            "busy": busy_percent if has_utilization else None,
            "memory": memory_percent,
            "watts": self._watts("PowerUsage"),
            "most_watts": self._watts("EnforcedPowerLimit"),
            "xids": [(xid, time.monotonic() - at) for xid, at in self.xids],
            "ecc_errors": self._new_ecc_errors,
            "ecc_age": time.monotonic() - self._ecc_rose_at,
            "is_lost": self.is_lost,
            "is_throttled": bool(clock_reasons & _ANY_SLOWDOWN),
            "is_idling": bool(clock_reasons & _GPU_IDLE),
            "megahertz": megahertz.value,
        }


def collect_xids(nvml: CDLL, devices: list[Device]) -> None:
    """Wait for Xid events for ever, and add each to its device. This runs in its own thread.

    NVML does not keep past events for a later query, so we must listen from the start.
    """
    event_set = c_void_p()
    event = _Event()
    if nvml.nvmlEventSetCreate(byref(event_set)):
        return
    by_handle = {device.handle.value: device for device in devices if device.handle}
    for device in by_handle.values():
        nvml.nvmlDeviceRegisterEvents(device.handle, c_ulonglong(_EVENT_TYPE_XID), event_set)
    while True:
        error = nvml.nvmlEventSetWait_v2(event_set, byref(event), _EVENT_WAIT_MS)
        if error:
            # Keep listening after an error. If one GPU is lost, others may yet fail.
            time.sleep(0 if error == _ERROR_TIMEOUT else _SECONDS_BEFORE_RETRY)
        elif source := by_handle.get(event.device):
            source.xids = [*source.xids, (event.xid, time.monotonic())][-_MOST_XIDS:]


def main() -> None:
    """Answer requests until standard input closes. Exit at once if NVML cannot be used."""
    # Slurm sends the job's signals to this process too, and they must not end it.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    nvml = CDLL("libnvidia-ml.so.1")
    count = c_uint()
    if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(byref(count)):
        return
    devices = [Device(nvml, index) for index in range(count.value)]
    threading.Thread(target=collect_xids, args=(nvml, devices), daemon=True).start()
    for line in sys.stdin:
        asked = [devices[int(number)] for number in line.split()] or devices
        print(json.dumps([device.read() for device in asked]), flush=True)


if __name__ == "__main__":
    main()
