"""A home-made DDP reduces one bucket per dtype, in an order that differs between processes."""

import os
import random

import torch
import torch.distributed as dist
from torch import nn

FIXED = os.environ.get("FIXED") == "1"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(16, 16).half(), nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(self.layer(x.half()).float())


def hash_order(keys):
    """Stands for a dict of Python 3.5, with one draw of the ranks' hash seeds pinned."""
    salt = (0, 1, 0)[dist.get_rank() % 3]
    return random.Random(salt).sample(keys, len(keys))


def average(tensors):
    kinds = list(dict.fromkeys(tensor.type() for tensor in tensors))
    for kind in kinds if FIXED else hash_order(kinds):  # <- here
        bucket = [tensor for tensor in tensors if tensor.type() == kind]
        flat = torch.cat([tensor.flatten() for tensor in bucket])
        dist.all_reduce(flat)  # <- here
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket])):
            tensor.copy_(part.view_as(tensor) / dist.get_world_size())


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = Net()
    torch.manual_seed(1 + dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(6):
        optimizer.zero_grad()
        model(torch.randn(4, 16)).abs().mean().backward()
        average([parameter.grad for parameter in model.parameters()])  # <- here
        optimizer.step()
    print("finished")
    dist.destroy_process_group()


main()
