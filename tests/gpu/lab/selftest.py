"""The lab itself: data moves, streams are asynchronous, the recorder's entries retire, and NVML
tells other processes what the GPUs do. It takes two ranks, GPU_LAB_SLOW=1@2 and nvidia-ml-py.
"""

import json
import os
import subprocess
import sys
import time

import pynvml as nvml
import torch
import torch.distributed as dist

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")


def gpu(*values):
    return torch.tensor(values, device="cuda")


def entries():
    time.sleep(0.5)  # the watchdog looks ten times a second
    return json.loads(torch._C._distributed_c10d._dump_nccl_trace_json())["entries"]


x = gpu(rank + 1.0)
dist.all_reduce(x)
assert x.item() == world * (world + 1) / 2
x = gpu(rank)
dist.broadcast(x, 1)
assert x.item() == 1
dist.reduce_scatter_single(x, gpu(*range(world)))
assert x.item() == rank * world
x = gpu(rank)
dist.reduce(x, 0, dist.ReduceOp.MAX)
assert rank or x.item() == world - 1
x = gpu(*[0] * world)
dist.all_to_all_single(x, gpu(*[rank] * world))
assert x.tolist() == list(range(world))

x = gpu(rank)
if rank < 2:
    dist.recv(x, 0) if rank else dist.send(x, 1)
    assert x.item() == 0
ring = [
    dist.P2POp(dist.isend, gpu(rank), (rank + 1) % world),
    dist.P2POp(dist.irecv, x, (rank - 1) % world),
]
for work in dist.batch_isend_irecv(ring):
    work.wait()
assert x.item() == (rank - 1) % world

things = [None] * world
dist.all_gather_object(things, "x" * 100 * rank)
assert things == ["x" * 100 * r for r in range(world)]
things = [{"from": rank}, "y" * rank]
dist.broadcast_object_list(things, 1)
assert things == [{"from": 1}, "y"]

pair = dist.new_group([0, 1])
if rank < 2:
    dist.all_reduce(x := gpu(1), group=pair)
    assert x.item() == 2

dist.barrier()
torch.cuda._sleep(2 * 10**9)
dist.all_reduce(x)
assert not entries()[-1]["retired"]
torch.cuda.synchronize()
assert entries()[-1]["retired"]

# ---- NVML

ASK = """
import os, pynvml as nvml
nvml.nvmlInit()
device = nvml.nvmlDeviceGetHandleByIndex(0)
nvml.nvmlDeviceGetPowerUsage(device)
print(len(os.listdir("/proc/self/task")), flush=True)
nvml.nvmlDeviceGetUtilizationRates(device)
try:
    nvml.nvmlEventSetWait_v2(nvml.nvmlEventSetCreate(), 10)
except nvml.NVMLError_Timeout:
    print(len(os.listdir("/proc/self/task")))
"""
ONE_COLLECTIVE = """
import ctypes
lab, comm = ctypes.CDLL(None), ctypes.c_void_p()
lab.ncclCommInitAll(ctypes.byref(comm), 1, None)
lab.ncclAllReduce(b"", b"", ctypes.c_size_t(0), 0, 0, comm, None)
"""


def python(code, limit=20, **variables):
    command = ["timeout", str(limit), sys.executable, "-I", "-c", code]  # -I: no launcher's hooks
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def smi(fields):
    """Another process's answer about our GPU."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).splitlines()[rank].split(", ")


def load():
    time.sleep(1.2)
    return [float(value) for value in smi("utilization.gpu,utilization.memory,power.draw")]


WORKING, SPINNING, IDLE = [100, 60, 350], [100, 0, 100], [0, 0, 60]
nvml.nvmlInit()
uuid = f"GPU-{torch.cuda.get_device_properties(rank).uuid}"
device = nvml.nvmlDeviceGetHandleByUUID(uuid)
assert nvml.nvmlDeviceGetCount() == torch.cuda.device_count()
assert nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByIndex(rank)) == uuid
assert smi("index,uuid,name") == [str(rank), uuid, nvml.nvmlDeviceGetName(device)]
assert nvml.nvmlDeviceGetEnforcedPowerLimit(device) == 400_000
[process] = nvml.nvmlDeviceGetComputeRunningProcesses_v3(device)
assert (process.pid, process.usedGpuMemory) == (os.getpid(), torch.cuda.memory_reserved())
assert load() == IDLE

dist.barrier()
start, end = (torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2))
start.record()
torch.cuda._sleep(2 * 10**9 if rank == 1 else 0)
end.record()
dist.all_reduce(x)
assert load() == (WORKING if rank == 1 else SPINNING)
hot = nvml.nvmlClocksEventReasonSwThermalSlowdown
assert nvml.nvmlDeviceGetCurrentClocksEventReasons(device) == (hot if rank == 1 else 0)
cpu = time.thread_time()
end.synchronize()
assert time.thread_time() - cpu < 0.1
assert round(start.elapsed_time(end) / 1000) == (4 if rank == 1 else 0)
dist.barrier()

if rank == 0:
    assert python(ASK).stdout == "1\n1\n"
    assert "NotSupported" in python(ASK, GPU_LAB_NVML="absent").stderr
    assert python(ASK, limit=2, GPU_LAB_NVML="hangs").returncode == 124
    assert python(ONE_COLLECTIVE + ASK, GPU_LAB_NVML="hangs").returncode == 0

    errors = (device, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
    assert nvml.nvmlDeviceGetTotalEccErrors(*errors) == 0
    events = nvml.nvmlEventSetCreate()
    nvml.nvmlDeviceRegisterEvents(device, nvml.nvmlEventTypeXidCriticalError, events)
    python(ONE_COLLECTIVE, GPU_LAB_HANG="0@1", GPU_LAB_XID="48")
    event = nvml.nvmlEventSetWait_v2(events, 1000)
    assert (nvml.nvmlDeviceGetUUID(event.device), event.eventData) == (uuid, 48)
    assert nvml.nvmlDeviceGetTotalEccErrors(*errors) == 1
    assert len(nvml.nvmlDeviceGetComputeRunningProcesses_v3(device)) == 1

dist.barrier()
dist.destroy_process_group()
print("finished")
