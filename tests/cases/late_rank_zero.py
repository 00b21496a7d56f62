"""Healthy: rank 0 comes late to the rendezvous, and by then the others retry only seldom."""

import os
import time

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))

rank = int(os.environ["RANK"])
deadline = time.monotonic() + 1.5 * LULL * (rank == 0)
while time.monotonic() < deadline:
    sorted(range(100_000))
dist.init_process_group("gloo")
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
