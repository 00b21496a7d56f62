"""Rank 0 queues a long evaluation, reads no result, and joins rank 1 in a barrier.

Expect: finished
Needs: NVML
"""

import torch.distributed as dist
from common import LULL, finish, join, work

rank = join()
if rank == 0:
    work(LULL)
dist.barrier()
finish()
