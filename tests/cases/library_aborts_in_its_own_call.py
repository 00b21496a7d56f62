"""The twin of gather_unpadded: rank 1 aborts by itself, while its peers are in a collective."""

import os

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for step in range(4):
    if (step, dist.get_rank()) == (2, 1):
        os.abort()  # <- here
    dist.all_reduce(torch.ones(4))
print("finished")
