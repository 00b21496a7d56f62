"""Rank 1 reduces over its pair first, while rank 0 reduces over the whole job first."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
pair = dist.new_group([0, 1])
if rank == 1:
    dist.all_reduce(torch.ones(4), group=pair)  # <- here
dist.all_reduce(torch.ones(4))
if rank == 0:
    dist.all_reduce(torch.ones(4), group=pair)
