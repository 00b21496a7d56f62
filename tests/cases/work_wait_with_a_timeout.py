"""Healthy: each rank gives up on a side collective after its own timeout, and carries on."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))

dist.init_process_group("gloo")
sides = [dist.new_group(), dist.new_group()]
mine, other = sides[dist.get_rank()], sides[1 - dist.get_rank()]
work = dist.all_reduce(torch.ones(1), group=mine, async_op=True)
try:
    work.wait(timedelta(seconds=LULL))
except RuntimeError:
    print("the peer is late")
dist.all_reduce(torch.ones(1), group=other)
dist.barrier()
print("finished")
dist.destroy_process_group()
