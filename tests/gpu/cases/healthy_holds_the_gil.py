"""Rank 0 computes in one call that holds the GIL, with a receive posted for later.

Expect: finished
"""

import time

import torch.distributed as dist
from common import LULL, data, finish, join

rank = join()
x = data()
dist.send(x, 0) if rank else dist.recv(x, 1)
if rank == 0:
    receipt = dist.irecv(x, 1)
    began = time.thread_time()
    sum(range(10**7))
    sum(range(int(10**7 * LULL / (time.thread_time() - began))))
dist.barrier()
dist.send(x, 0) if rank else receipt.wait()
finish()
