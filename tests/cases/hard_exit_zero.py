"""Rank 0 leaves by os._exit(0), with no word to anybody."""

import os

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
if rank == 0:
    os._exit(0)
dist.all_reduce(torch.ones(4))
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
