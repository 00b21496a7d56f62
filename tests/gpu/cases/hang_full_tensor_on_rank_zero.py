"""Rank 0 alone gathers a sharded weight, which is a coalesced call.

Expect: collective-mismatch
Blame: 0
Proven: yes
Says: full_tensor() gathers
"""

import torch.distributed as dist
from common import data, finish, join, sharded

rank = join()
model = sharded()
model(data()).sum().backward()
if rank == 0:
    model[0].weight.full_tensor().cpu()  # <- here
dist.barrier()
finish()
