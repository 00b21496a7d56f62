"""Metrics are reduced in the background, and rank 0 posts its share only after a slow save."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
for epoch in range(2):
    loss, seen = torch.ones(1), torch.ones(4)
    pending = [dist.all_reduce(loss, async_op=True)]
    if rank == 0 and epoch == 1:
        time.sleep(float(os.environ.get("LULL", "40")))
    pending.append(dist.all_reduce(seen, async_op=True))
    while rank == 1 and not pending[-1].is_completed():
        time.sleep(0.1)
    for work in pending:
        work.wait()
dist.destroy_process_group()
print("finished")
