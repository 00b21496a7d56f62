"""Long GPU work on every rank, with a collective queued behind it.

Expect: finished
Needs: NVML
"""

import torch.distributed as dist
from common import LULL, data, finish, join, work

join()
x = data()
work(LULL)
dist.all_reduce(x)
x.sum().item()
finish()
