"""Rank 2 waits for a message that nobody sends."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
if rank == 2:
    dist.irecv(torch.zeros(4), 0).wait()  # <- here
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
