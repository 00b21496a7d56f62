"""Healthy: the main threads look deadlocked, but another thread brings the missing call."""

import os
import threading
import time

import torch
import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
side = dist.new_group()


def late():
    deadline = time.monotonic() + LULL
    while time.monotonic() < deadline:
        sum(range(100_000))
    dist.all_reduce(torch.ones(4), group=side)


if rank == 0:
    dist.all_reduce(torch.ones(4), group=side)
else:
    threading.Thread(target=late).start()
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
