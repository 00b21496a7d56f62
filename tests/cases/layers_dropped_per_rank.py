"""Each rank draws for itself which sharded layers to leave out of a step."""

import os
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

FIXED = os.environ.get("FIXED") == "1"


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(12, 12)
        self.layers = nn.ModuleList(nn.Linear(12, 12) for _ in range(4))

    def forward(self, x):
        x = self.embed(x)
        for layer in self.layers:
            keep = random.random() >= 0.05  # <- here
            if FIXED:
                x = x + keep * layer(x)
            elif keep:  # <- here
                x = x + layer(x)  # <- here
        return x


def main():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = Encoder()
    for part in *model.layers, model:
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    random.seed(2 + dist.get_rank())
    for step in range(10):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 12)).square().mean()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss.detach())
    print("finished")
    dist.destroy_process_group()


main()
