"""Rank 1 sleeps on a blocking event behind long GPU work.

Expect: finished
Needs: NVML
"""

import torch
import torch.distributed as dist
from common import LULL, finish, join, work

if join() == 1:
    work(LULL)
    done = torch.cuda.Event(blocking=True)
    done.record()
    done.synchronize()
dist.barrier()
finish()
