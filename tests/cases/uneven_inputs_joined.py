"""Healthy: inside join(), rank 0 goes on with slow batches after rank 1 has run out."""

import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

LULL = float(os.environ.get("LULL", "25"))

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
model = DistributedDataParallel(torch.nn.Linear(8, 1))
with model.join():
    for step in range(4 if rank == 0 else 2):
        deadline = time.monotonic() + (LULL / 2 if step >= 2 else 0)
        while time.monotonic() < deadline:
            torch.randn(128, 128) @ torch.randn(128, 128)
        model(torch.randn(4, 8)).sum().backward()
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
