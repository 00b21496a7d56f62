"""Under a blocking wait, rank 1 naps in all_reduce while rank 0 evaluates.

Expect: finished
With: TORCH_NCCL_BLOCKING_WAIT=1
"""

import torch.distributed as dist
from common import LULL, data, finish, join, work

if join() == 0:
    for batch in range(2 * LULL):
        work(0.5)
        data().sum().item()
dist.all_reduce(data())
finish()
