"""The twin of resume_file_seen_by_some: rank 1 is served and goes on, while rank 2 is late."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
until = time.monotonic() + float(os.environ["LULL"]) * (dist.get_rank() == 2)
while time.monotonic() < until:
    torch.save(torch.ones(10_000), "part.pt")
    time.sleep(0.5)
dist.broadcast(torch.ones(4), src=0)
dist.all_reduce(torch.ones(4))
print("finished")
