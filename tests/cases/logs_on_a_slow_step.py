"""Rank 1 makes one all-reduce too many. It pairs up, so the job hangs only at its end."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for step in range(3000):
    dist.all_reduce(torch.ones(1))
    was_slow = (step, dist.get_rank()) == (2500, 1)
    if was_slow:
        dist.all_reduce(torch.ones(1))  # <- here
dist.barrier()
print("finished")
