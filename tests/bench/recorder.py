"""What torch's Flight Recorder adds to each collective on the host, on the GPU lab.

safelaunch turns it on where torch has it off. TESTS_GPU_VENV names the environment of such a torch.
"""

import statistics

from common import Job, folder_with
from gpu_lab import on_the_lab

REDUCES = """
import time, torch, torch.distributed as dist
dist.init_process_group("nccl")
data = torch.ones(16, device="cuda")

def microseconds(depth):
    if depth:  # Each entry keeps the stack, and under Lightning that is about forty frames deep.
        return microseconds(depth - 1)
    began = time.thread_time()
    for _ in range(1000):
        dist.all_reduce(data)
    return (time.thread_time() - began) * 1000

print(min(microseconds(40) for _ in range(10)))
dist.destroy_process_group()
"""


def cost(entries):
    options = on_the_lab(1, TORCH_FR_BUFFER_SIZE=entries, TORCH_NCCL_TRACE_BUFFER_SIZE=entries)
    with folder_with(REDUCES) as folder, Job(["--devices=1", "train.py"], folder, **options) as job:
        return float(job.ends_with(0).out)


off, on = map(statistics.median, zip(*[(cost(0), cost(2000)) for _ in range(3)]))
print(f"CPU time for each all_reduce: {off:.1f} µs with the recorder off, {on:.1f} µs with it on")
