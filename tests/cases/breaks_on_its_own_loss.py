"""Rank 1 stops early on a loss of its own, and waits for the others at the end."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(8, 1))
for epoch in range(4):
    for _ in range(3):
        model(torch.randn(4, 8)).sum().backward()  # <- here
    has_converged = (epoch, dist.get_rank()) == (1, 1)
    if has_converged:
        break
dist.barrier()
print("finished")
