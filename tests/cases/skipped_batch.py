"""Rank 1 skips a batch whose loss is not finite, and so finishes a step early."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
model = DistributedDataParallel(torch.nn.Linear(8, 1))
for step in range(8):
    if (rank, step) == (1, 4):
        continue
    model(torch.randn(4, 8)).sum().backward()
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
