"""Rank 0 computes in one call that holds the GIL, while rank 1 is in a barrier.

Expect: finished
"""

import time

import torch.distributed as dist
from common import LULL, finish, join

if join() == 0:
    began = time.thread_time()
    sum(range(10**7))
    sum(range(int(10**7 * LULL / (time.thread_time() - began))))
dist.barrier()
finish()
