"""Rank 1 sleeps for ever in native code that keeps the GIL."""

import ctypes

import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
if rank == 1:
    ctypes.PyDLL(None).sleep(10_000)  # <- here
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
