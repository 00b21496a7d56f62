"""Rank 0 sends, and is then in one long call on the CPU, whose result rank 1 needs first.

Expect: finished
Options: defaults
"""

import torch.distributed as dist
from common import LULL, compute_in_one_call, data, finish, join

rank = join()
x, side = data(), dist.new_group(backend="gloo")
dist.recv(x, 0) if rank else dist.send(x, 1)
if rank == 0:
    dist.send(x, 1)
    compute_in_one_call(LULL)
dist.barrier(side)
if rank == 1:
    dist.recv(x, 0)
finish()
