"""Rank 1 waits for a lock while rank 0 spins in backward, on autograd's thread.

Expect: rank-blocked
Blame: 1
"""

import threading

import torch
import torch.distributed as dist
from common import data, finish, join, training


def reduce_and_wait(_gradient):
    dist.all_reduce(data())
    torch.cuda.synchronize()


lock = threading.Lock()
rank = join()
model, optimizer = training()
for step in range(10):
    if rank == 1 and step >= 5:
        lock.acquire()  # <- here
    loss = model(data()).sum()
    loss.register_hook(reduce_and_wait)
    loss.backward()
    optimizer.step()
finish()
