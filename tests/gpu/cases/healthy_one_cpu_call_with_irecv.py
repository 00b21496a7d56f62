"""Rank 0 is in one long call on the CPU, with a receive posted for later.

Expect: finished
"""

import torch.distributed as dist
from common import LULL, compute_in_one_call, data, finish, join

rank = join()
x = data()
dist.recv(x, 1) if rank == 0 else dist.send(x, 0)
if rank == 0:
    receipt = dist.irecv(x, 1)
    compute_in_one_call(LULL)
dist.barrier()
receipt.wait() if rank == 0 else dist.send(x, 0)
finish()
