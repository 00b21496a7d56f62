"""Long GPU work on rank 0, with a collective behind it; the recorder knows when calls start.

Expect: finished
With: TORCH_NCCL_ENABLE_TIMING=1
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
