"""Rank 1 sleeps, while rank 0 sets up a communicator inside a functional collective.

Expect: rank-blocked
Blame: 1
"""

import time

import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from common import data, finish, join

rank = join()
group = dist.new_group()
if rank == 1:
    time.sleep(3600)  # <- here
functional.all_reduce(data(), "sum", group).sum().item()
finish()
