"""What NVML shows for work and for a stuck collective, and what safelaunch makes of each.

Timeout: off
"""

import json
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from common import data, finish, join, work

from safelaunch.base import wire
from safelaunch.judge.gpu_work import state_of
from safelaunch.model import GpuReading
from safelaunch.observe import nvml_reader

SETTLES = 2  # seconds; NVML averages over up to one


def show(doing):
    print(file=reader.stdin, flush=True)
    readings = wire.decode(tuple[GpuReading, ...], json.loads(reader.stdout.readline() or "[]"))
    uuid = f"GPU-{torch.cuda.get_device_properties(torch.cuda.current_device()).uuid}"
    for gpu in [each for each in readings if each.uuid == uuid] or [GpuReading(0)]:
        figures = f"{gpu.busy} | {gpu.memory} | {gpu.watts:.0f} of {gpu.most_watts:.0f}"
        print(f"| {doing} | {figures} | {state_of([gpu]).value} |", flush=True)


rank = join()
host = dist.new_group(backend="gloo")
if rank == 0:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    reader = subprocess.Popen([sys.executable, "-I", nvml_reader.__file__], **pipes)
    print("| The GPU | Busy, % | Memory, % | Watts | Taken for |\n|---|---|---|---|---|")
    time.sleep(SETTLES)
    show("has nothing to do")
    work(2 * SETTLES)
    time.sleep(SETTLES)
    show("multiplies large matrices")
    small, until = torch.ones(256, 256, device="cuda"), time.monotonic() + SETTLES
    torch.cuda.synchronize()
    while time.monotonic() < until + SETTLES:
        small @ small
    show("multiplies small matrices")
    dist.all_reduce(data())
    time.sleep(SETTLES)
    show("waits in an all_reduce")
    reader.communicate()
dist.barrier(host)
if rank == 1:
    dist.all_reduce(data())
finish()
