"""Rank 0 computes at one line with an all_reduce pending, for which rank 1 is not ready.

Expect: finished
Options: defaults
"""

import time

import torch.distributed as dist
from common import LULL, data, finish, join

rank = join()
x, side = data(), dist.new_group(backend="gloo")
if rank == 0:
    dist.all_reduce(x)
    until = time.monotonic() + LULL
    while time.monotonic() < until:
        sum(range(10**6))
dist.barrier(side)
if rank == 1:
    dist.all_reduce(x)
finish()
