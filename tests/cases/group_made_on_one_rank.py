"""Only rank 0 calls new_group, which every rank must."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
if rank == 0:
    dist.new_group([0, 1])  # <- here
dist.all_reduce(torch.ones(4))
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
