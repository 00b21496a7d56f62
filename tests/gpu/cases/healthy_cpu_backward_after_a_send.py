"""Rank 0 sends, and then runs a long backward pass on the CPU, whose result rank 1 needs first.

Expect: finished
Options: defaults
"""

import time

import torch
import torch.distributed as dist
from common import LULL, data, finish, join


def powers(count):

    weights = result = torch.eye(1200, requires_grad=True)
    for _ in range(count):
        result = result @ weights
    return result.sum()


rank = join()
x, side = data(), dist.new_group(backend="gloo")
dist.recv(x, 0) if rank else dist.send(x, 1)
if rank == 0:
    loss, began = powers(5), time.thread_time()
    loss.backward()
    loss = powers(int(5 * LULL / (time.thread_time() - began)))
    dist.send(x, 1)
    loss.backward()
dist.barrier(side)
if rank == 1:
    dist.recv(x, 0)
finish()
