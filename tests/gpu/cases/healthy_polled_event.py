"""Rank 1 awaits long GPU work with event.query() and sleep, while rank 0 waits in all_reduce.

Expect: finished
Needs: NVML
"""

import time

import torch
import torch.distributed as dist
from common import LULL, data, finish, join, work

rank = join()
x = data()
if rank == 1:
    work(LULL)
    done = torch.cuda.current_stream().record_event()
    while not done.query():
        time.sleep(0.5)
dist.all_reduce(x)
x.sum().item()
finish()
