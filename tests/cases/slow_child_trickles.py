"""Healthy: rank 0 waits for a child that copies a few bytes at a time."""

import os
import subprocess
import sys

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
COPY = """
import sys, time
with open("copy.bin", "wb", buffering=0) as file:
    for _ in range(int(float(sys.argv[1]) * 2)):
        file.write(bytes(100))
        time.sleep(0.5)
"""
if rank == 0:
    subprocess.run([sys.executable, "-c", COPY, str(LULL)], check=True)
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
