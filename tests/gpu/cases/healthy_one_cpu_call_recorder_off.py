"""With no recorder, rank 0 is in one long call on the CPU while rank 1 is in a barrier.

Expect: finished
With: TORCH_FR_BUFFER_SIZE=0 TORCH_NCCL_TRACE_BUFFER_SIZE=0
"""

import torch.distributed as dist
from common import LULL, compute_in_one_call, finish, join

if join() == 0:
    compute_in_one_call(LULL)
dist.barrier()
finish()
