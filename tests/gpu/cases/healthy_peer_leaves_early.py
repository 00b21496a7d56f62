"""Rank 1 queues its last all_reduce and ends, while rank 0's is behind 8 s of work.

Expect: finished
Needs: NVML
"""

import torch.distributed as dist
from common import data, join, work

rank = join()
x = data()
if rank == 0:
    work(8)
dist.all_reduce(x)
if rank == 0:
    x.sum().item()
dist.destroy_process_group()
print("finished")
