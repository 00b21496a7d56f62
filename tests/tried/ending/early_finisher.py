"""Rank 2 only prepares the data and exits; the others train on in a subgroup, with a long pause."""

import os
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
trainers = dist.new_group([0, 1])
data = torch.randn(8, 4)
dist.broadcast(data, src=2)
if rank == 2:
    sys.exit(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1), process_group=trainers)
for step in range(4):
    if rank == 0 and step == 2:
        time.sleep(float(os.environ.get("LULL", "40")))
    model(data).sum().backward()
dist.destroy_process_group()
print("finished")
