"""Rank 0 alone calls all_reduce, and then both call barrier.

Expect: collective-mismatch
Blame: 0
Proven: yes
"""

import torch.distributed as dist
from common import data, finish, join

rank = join()
if rank == 0:
    dist.all_reduce(data())  # <- here
dist.barrier()
finish()
