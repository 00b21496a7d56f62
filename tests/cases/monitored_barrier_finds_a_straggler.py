"""Healthy: rank 0's monitored barrier runs out, and it then joins the peer's all_reduce."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))

dist.init_process_group("gloo")
side = dist.new_group()
if dist.get_rank() == 0:
    try:
        dist.monitored_barrier(side, timeout=timedelta(seconds=LULL))
    except RuntimeError:
        print("rank 1 is a straggler")
dist.all_reduce(torch.ones(1))
dist.barrier()
print("finished")
dist.destroy_process_group()
