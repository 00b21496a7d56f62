"""A program of its own, since a call into a wedged driver never returns and cannot be killed.

For each line of numbers, it prints a `GpuReading` of those GPUs, or of all, as JSON. It uses
ctypes, because installing nvidia-ml-py would change what torch does in the training environment.
"""

from __future__ import annotations

import json
import signal
import sys
import threading
import time
from ctypes import CDLL, Structure, byref, c_uint, c_ulonglong, c_void_p, create_string_buffer

_TIMEOUT, _GPU_IS_LOST = 10, 15  # NVML's codes; 0 is success
_XID_EVENTS, _UNCORRECTED, _SINCE_THE_DRIVER_LOADED = 8, 1, 0
_SM_CLOCK = 1
_NOT_AVAILABLE = 2**64 - 1
_IDLE = 0x01  # This and the next are reasons for a lower clock.
_SLOWDOWNS = 0x08 | 0x20 | 0x40 | 0x80  # by the hardware, for heat (two), and by the power brake
_MOST_PROCESSES, _MOST_XIDS, _WAIT_MS, _REST = 1024, 16, 60_000, 1.0


class _Process(Structure):
    _fields_ = (("pid", c_uint), ("memory", c_ulonglong), ("mig_ids", c_uint * 2))


class _Event(Structure):
    _fields_ = (
        ("device", c_void_p),
        ("kind", c_ulonglong),
        ("xid", c_ulonglong),
        ("_", c_uint * 2),
    )


class Device:
    def __init__(self, nvml: CDLL, index: int) -> None:
        self.nvml, self.index, self.handle = nvml, index, c_void_p()
        self.is_lost = False
        self.xids: list[tuple[int, float]] = []
        nvml.nvmlDeviceGetHandleByIndex_v2(index, byref(self.handle))
        self._get("UUID", uuid := create_string_buffer(96), len(uuid))
        self.uuid = uuid.value.decode(errors="replace")
        self._ecc_errors_before = self._ecc_errors()
        self._ecc_rise = 0, time.monotonic()  # the count since we began, and when it was first seen

    def _get(self, name: str, *arguments: object) -> bool:
        function = getattr(self.nvml, f"nvmlDeviceGet{name}", None)  # An old driver lacks some.
        if not function or not self.handle:
            return False
        code = function(self.handle, *arguments)
        self.is_lost |= code == _GPU_IS_LOST
        return not code

    def _ecc_errors(self) -> int:
        count = c_ulonglong()
        self._get("TotalEccErrors", _UNCORRECTED, _SINCE_THE_DRIVER_LOADED, byref(count))
        return count.value

    def _watts(self, name: str) -> float:
        self._get(name, byref(milliwatts := c_uint()))
        return milliwatts.value / 1000

    def read(self) -> dict[str, object]:
        rates = (c_uint * 2)()
        count = c_uint(_MOST_PROCESSES)
        processes = (_Process * _MOST_PROCESSES)()
        # In early R535 drivers, the entries of _v3 have another size. Those of _v2 never change.
        names = ("ComputeRunningProcesses_v2", "ComputeRunningProcesses_v3")
        is_listed = any(self._get(name, byref(count), processes) for name in names)
        listed = processes[: count.value] if is_listed else []
        reasons = c_ulonglong()
        clock = c_uint()
        if not self._get("CurrentClocksEventReasons", byref(reasons)):
            self._get("CurrentClocksThrottleReasons", byref(reasons))
        self._get("ClockInfo", _SM_CLOCK, byref(clock))
        if (ecc_errors := self._ecc_errors() - self._ecc_errors_before) > self._ecc_rise[0]:
            self._ecc_rise = ecc_errors, time.monotonic()
        return {
            "number": self.index,
            "uuid": self.uuid,
            "pids": [each.pid for each in listed],
            "held": [each.memory if each.memory < _NOT_AVAILABLE else 0 for each in listed],
            "busy": rates[0] if self._get("UtilizationRates", rates) else None,
            "memory": rates[1],
            "watts": self._watts("PowerUsage"),
            "most_watts": self._watts("EnforcedPowerLimit"),
            "xids": [(xid, time.monotonic() - at) for xid, at in self.xids],
            "ecc_errors": self._ecc_rise[0],
            "ecc_age": time.monotonic() - self._ecc_rise[1],
            "is_lost": self.is_lost,
            "is_throttled": bool(reasons.value & _SLOWDOWNS),
            "is_idling": bool(reasons.value & _IDLE),
            "megahertz": clock.value,
        }


def listen(nvml: CDLL, devices: list[Device]) -> None:
    """NVML keeps no Xid for those who ask later, so we listen from the start."""
    events = c_void_p()
    event = _Event()
    if nvml.nvmlEventSetCreate(byref(events)):
        return
    by_handle = {device.handle.value: device for device in devices if device.handle}
    for device in by_handle.values():
        nvml.nvmlDeviceRegisterEvents(device.handle, c_ulonglong(_XID_EVENTS), events)
    while True:
        if code := nvml.nvmlEventSetWait_v2(events, byref(event), _WAIT_MS):
            # If one GPU is lost, others may yet fail.
            time.sleep(0 if code == _TIMEOUT else _REST)
        elif found := by_handle.get(event.device):
            found.xids = [*found.xids, (event.xid, time.monotonic())][-_MOST_XIDS:]


def main() -> None:
    # Slurm sends the job's signals to us too.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    nvml = CDLL("libnvidia-ml.so.1")
    count = c_uint()
    if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(byref(count)):
        return
    devices = [Device(nvml, index) for index in range(count.value)]
    threading.Thread(target=listen, args=(nvml, devices), daemon=True).start()
    for line in sys.stdin:
        asked = [devices[int(number)] for number in line.split()] or devices
        print(json.dumps([device.read() for device in asked]), flush=True)


if __name__ == "__main__":
    main()
