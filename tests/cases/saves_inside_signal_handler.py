"""A signal finds rank 0 between steps; its handler saves while the peers are in backward."""

import os
import signal
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
model = DistributedDataParallel(torch.nn.Linear(8, 1))


def save_and_requeue(number, frame):
    if rank == 0:
        torch.save(model.module.state_dict(), "requeue.pt")
    dist.barrier()  # <- here
    raise SystemExit


signal.signal(signal.SIGUSR1, save_and_requeue)
pids = [None] * dist.get_world_size()
dist.all_gather_object(pids, os.getpid())

for step in range(20):
    if (step, rank) == (5, 0):
        time.sleep(1)  # a slow batch, during which the scheduler signals every rank
        for pid in reversed(pids):
            os.kill(pid, signal.SIGUSR1)
    model(torch.randn(4, 8)).sum().backward()
print("finished")
