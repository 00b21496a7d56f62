"""One rank tries for a side group with a short timeout, and then does without it."""

import os
from datetime import timedelta

import torch.distributed as dist

dist.init_process_group("gloo")
if dist.get_rank() == 0:
    try:
        dist.new_group([0, 1], timeout=timedelta(seconds=float(os.environ["LULL"])))
    except RuntimeError:
        print("no side group")
dist.barrier()
print("finished")
