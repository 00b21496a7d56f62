"""Long GPU work on rank 0, with a barrier behind it; the recorder knows when calls start.

Expect: finished
With: TORCH_NCCL_ENABLE_TIMING=1
"""

import torch.distributed as dist
from common import LULL, finish, join, work

rank = join()
if rank == 0:
    work(LULL)
dist.barrier()
finish()
