"""Healthy: rank 1 hands its all_reduce to a late pool thread, and waits in a side barrier."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))


def flush():
    time.sleep(LULL)
    dist.all_reduce(torch.ones(1))


dist.init_process_group("gloo")
side = dist.new_group()
if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(1))
else:
    ThreadPoolExecutor(1).submit(flush)
dist.barrier(side)
dist.barrier()
print("finished")
dist.destroy_process_group()
