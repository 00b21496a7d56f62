"""A hook of rank 0's computes between polls of its Work, and then lets rank 1 come to that call.

Expect: finished
Options: defaults
"""

import time

import torch.distributed as dist
from common import LULL, data, finish, join, one_call


def overlap(_gradient):
    work, until = dist.all_reduce(data(), async_op=True), time.monotonic() + LULL
    while not work.is_completed() and time.monotonic() < until:
        piece()


rank, piece = join(), one_call(0.05)
side = dist.new_group(backend="gloo")
if rank == 0:
    loss = data().requires_grad_().sum()
    loss.register_hook(overlap)
    loss.backward()
dist.barrier(side)
if rank == 1:
    dist.all_reduce(data())
finish()
