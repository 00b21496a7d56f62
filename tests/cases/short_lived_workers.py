"""Healthy: rank 0 preprocesses in a pool whose workers live for one task each."""

import multiprocessing
import os
import time

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()


def tokenize(_):
    return sum(range(1_000_000))


if rank == 0:
    deadline = time.monotonic() + LULL
    with multiprocessing.Pool(2, maxtasksperchild=1) as pool:
        while time.monotonic() < deadline:
            pool.map(tokenize, range(8), chunksize=1)
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
