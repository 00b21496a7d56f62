"""Rank 1 skips the very first collective, and makes the communicator in its second.

Expect: collective-mismatch
Blame: 0
Proven: yes
"""

import torch.distributed as dist
from common import data, finish, join

rank = join(warm=False)
if rank == 0:
    dist.broadcast(data(), 0)  # <- here
dist.barrier()
finish()
