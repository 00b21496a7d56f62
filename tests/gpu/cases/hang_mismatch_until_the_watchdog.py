"""Two ranks deadlock, and torch's watchdog is the first to act.

Expect: collective-mismatch
With: TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=100
Timeout: off
Says: torch's own timeout
"""

import datetime

import torch.distributed as dist
from common import data, finish, join

rank = join(timeout=datetime.timedelta(seconds=10))
if rank == 0:
    dist.all_reduce(x := data())
    x.sum().item()  # <- here
dist.barrier()
finish()
