"""Two ranks call two groups, each in its own order.

Expect: collective-mismatch
Says: in different orders
"""

import torch.distributed as dist
from common import data, finish, join

rank = join()
groups, x = [dist.new_group(), dist.new_group()], data()
for order in (groups, groups[::-1] if rank else groups):
    for group in order:
        dist.all_reduce(x, group=group)  # <- here
x.sum().item()
finish()
