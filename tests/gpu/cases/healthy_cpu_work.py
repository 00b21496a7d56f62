"""Rank 0 works on the CPU for long while rank 1 spins in a barrier.

Expect: finished
"""

import time

import torch.distributed as dist
from common import LULL, finish, join

rank = join()
if rank == 0:
    until = time.monotonic() + LULL
    while time.monotonic() < until:
        sum(range(10**6))
dist.barrier()
finish()
