"""Rank 0 alone reduces a score after an epoch, while the others have begun the next."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(8, 1))
for _ in range(3):
    for batch in torch.randn(4, 4, 8):
        model(batch).sum().backward()
    if dist.get_rank() == 0:
        dist.all_gather([torch.ones(1) for _ in range(3)], torch.ones(1))  # <- here
print("finished")
