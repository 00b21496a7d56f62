"""Rank 0 evaluates for long with a receive posted for later, while rank 1 is in a barrier.

Expect: finished
"""

import torch.distributed as dist
from common import LULL, data, finish, join, work

rank = join()
x = data()
dist.recv(x, 1) if rank == 0 else dist.send(x, 0)
if rank == 0:
    receipt = dist.irecv(x, 1)
    for batch in range(2 * LULL):
        work(0.5)
        data().sum().item()
dist.barrier()
receipt.wait() if rank == 0 else dist.send(x, 0)
finish()
