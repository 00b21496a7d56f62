"""Each step has one message and one all_reduce, until rank 1 sleeps between the two.

Expect: rank-blocked
Blame: 1
"""

import time

import torch.distributed as dist
from common import data, finish, join

rank = join(warm=False)
x = data()
for step in range(10):
    dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
    if rank == 1 and step == 5:
        time.sleep(3600)  # <- here
    dist.all_reduce(x)
    x.sum().item()
finish()
