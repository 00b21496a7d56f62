"""Healthy: rank 0 runs one short helper after another, each of which mostly waits."""

import os
import subprocess

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))

dist.init_process_group("gloo")
if dist.get_rank() == 0:
    for _ in range(int(LULL * 2)):
        subprocess.run(["sh", "-c", "sleep 0.5; echo 1.0"], capture_output=True, check=True)
dist.barrier()
print("finished")
dist.destroy_process_group()
