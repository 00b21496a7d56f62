"""Rank 2 raises, closes its connections and lingers; its peers are the first to die."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
try:
    for step in range(9):
        if (rank, step) == (2, 4):
            raise ValueError("bad sample")  # <- here
        dist.all_reduce(torch.ones(4))
except ValueError:
    dist.destroy_process_group()
    time.sleep(60)
    raise
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
