"""Rank 0 validates through the DDP wrapper, whose forward broadcasts BatchNorm's buffers."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def validate():
    model.eval()
    with torch.no_grad():
        return model(torch.randn(16, 8)).square().mean().item()  # <- here


for _epoch in range(2):
    model.train()
    for batch in torch.randn(4, 4, 8):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print("validation loss", validate())
    dist.barrier()
print("finished")
