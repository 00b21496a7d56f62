"""Rank 0 sends, and then a hook of its backward pass computes on the CPU, on autograd's thread.

Expect: finished
Options: defaults
"""

import torch.distributed as dist
from common import LULL, compute_in_one_call, data, finish, join

rank = join()
x, side = data(), dist.new_group(backend="gloo")
dist.recv(x, 0) if rank else dist.send(x, 1)
if rank == 0:
    loss = data().requires_grad_().sum()
    loss.register_hook(lambda _: compute_in_one_call(LULL))
    dist.send(x, 1)
    loss.backward()
dist.barrier(side)
if rank == 1:
    dist.recv(x, 0)
finish()
