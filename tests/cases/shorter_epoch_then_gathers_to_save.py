"""Rank 0 has fewer batches, and reaches a save that every rank calls. gloo aborts a rank."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
model = fully_shard(torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Linear(64, 64)))


def save():
    for parameter in model.parameters():
        parameter.full_tensor()  # <- here


batches = torch.randn(3 if dist.get_rank() == 0 else 5, 4, 8)
for epoch in range(2):
    for batch in batches:
        model(batch).sum().backward()
    save()
