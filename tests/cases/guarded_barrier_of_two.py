"""Two ranks, so no majority: only the rank test tells who strayed."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
for step in range(5):
    if rank == 1 and step == 3:
        dist.barrier()  # <- here
    dist.all_reduce(torch.ones(4))
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
