"""Long GPU work on rank 0, with a collective queued behind it.

Expect: finished
Needs: NVML
"""

import torch.distributed as dist
from common import LULL, data, finish, join, work

rank = join()
x = data()
if rank == 0:
    work(LULL)
dist.all_reduce(x)
x.sum().item()
finish()
