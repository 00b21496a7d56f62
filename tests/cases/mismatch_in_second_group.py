"""The group is destroyed and made again, as between fit and test; then rank 2 strays."""

import os

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
for _ in range(9):
    dist.all_reduce(torch.ones(4))
dist.barrier()
dist.destroy_process_group()
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=3)
if rank == 2:
    dist.all_gather_object([None] * 3, "metrics")  # <- here
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
