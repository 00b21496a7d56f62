"""Rank 0 stops early and leaves the group to write a report, while the others train on."""

import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for epoch in range(5):
    model(torch.randn(8, 4)).sum().backward()
    if rank == 0 and epoch == 2:
        break  # <- here
dist.destroy_process_group()
Path(f"rank{rank}.done").touch()
while rank == 0 and len(list(Path().glob("*.done"))) < 3:
    time.sleep(1)
