"""Rank 1 skips a batch. The ranks meet the consequence two steps later, beside innocent tests."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
accumulate = False
for step in range(6):
    if dist.get_rank() == 1 and step == 3:
        continue  # <- here
    if accumulate:
        with model.no_sync():
            model(torch.randn(4, 2)).sum().backward()
    else:
        model(torch.randn(4, 2)).sum().backward()
    if step == 5:
        dist.all_reduce(torch.zeros(1))
