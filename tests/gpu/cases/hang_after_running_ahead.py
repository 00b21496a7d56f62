"""Rank 1 queues all its calls while rank 0 is late. Those finish, and then the last two differ.

Expect: collective-mismatch
Blame: 0
Proven: yes
"""

import time

import torch.distributed as dist
from common import data, finish, join, sharded

rank = join()
model = sharded()
if rank == 0:
    time.sleep(7)
loss = model(data()).sum()
loss.register_hook(lambda _: dist.all_reduce(data(), async_op=True).wait() and None)
loss.backward()
if rank == 0:
    dist.all_reduce(data())  # <- here
dist.barrier()
finish()
