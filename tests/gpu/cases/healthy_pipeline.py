"""Two stages pass messages for long, with no collective.

Expect: finished
"""

import torch.distributed as dist
from common import LULL, data, finish, join, work

rank = join()
x = data()
for step in range(2 * LULL):
    work(0.5)
    dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
    x.sum().item()
finish()
