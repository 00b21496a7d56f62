"""Pairs of ranks make their own groups, and one rank forgets to."""

import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
if rank != 2:
    dist.new_group([rank & 2, rank | 1], use_local_synchronization=True)  # <- here
dist.barrier()
print("finished")
