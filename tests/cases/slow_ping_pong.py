"""Healthy: two ranks only send and receive, which no collective counter shows."""

import os
import time

import torch
import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
for _ in range(int(LULL * 4)):
    for sender in (0, 1):
        if rank == sender:
            time.sleep(0.125)
            dist.send(torch.ones(1), 1 - rank)
        else:
            dist.recv(torch.ones(1), 1 - rank)
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
