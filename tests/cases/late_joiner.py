"""Healthy: rank 1 computes for a long time before it comes to the rendezvous."""

import os
import time

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))

rank = int(os.environ["RANK"])
deadline = time.monotonic() + LULL * rank
while time.monotonic() < deadline:
    sorted(range(100_000))
dist.init_process_group("gloo")
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
