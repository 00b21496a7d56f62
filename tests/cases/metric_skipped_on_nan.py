"""Rank 2 leaves out one step's gather, and goes on to the next step."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for step in range(6):
    dist.all_reduce(torch.ones(4))
    is_finite = (step, dist.get_rank()) != (3, 2)
    if is_finite:
        dist.all_gather([torch.ones(2) for _ in range(3)], torch.ones(2))  # <- here
print("finished")
