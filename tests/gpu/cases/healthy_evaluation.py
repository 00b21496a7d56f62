"""Rank 0 evaluates on its GPU for long while rank 1 spins in a barrier.

Expect: finished
"""

import torch.distributed as dist
from common import LULL, data, finish, join, work

rank = join()
if rank == 0:
    for batch in range(2 * LULL):
        work(0.5)
        data().sum().item()
dist.barrier()
finish()
