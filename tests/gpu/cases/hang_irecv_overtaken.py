"""Rank 1 awaits a message that rank 0 skips; an all_reduce issued after it has finished.

Expect: rank-blocked
Blame: 0
"""

import time

import torch.distributed as dist
from common import data, finish, join

rank = join()
x, y = data(), data()
dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
receipt = dist.irecv(x, 0) if rank == 1 else None
dist.all_reduce(y)
if rank == 0:
    time.sleep(3600)  # <- here
receipt.wait()
x.sum().item()
finish()
