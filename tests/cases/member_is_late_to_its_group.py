"""The twin of mesh_built_by_members: all make every group, and one comes late."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
until = time.monotonic() + float(os.environ["LULL"]) * (dist.get_rank() == 2)
while time.monotonic() < until:
    torch.ones(200, 200).exp()
groups = [dist.new_group(members) for members in ([0], [1, 2], [0, 1, 2])]
dist.barrier(groups[-1])
print("finished")
