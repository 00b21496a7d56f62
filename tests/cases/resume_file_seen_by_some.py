"""Rank 2 does not see the checkpoint, and trains while the others broadcast from it."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(8, 1))
sees_the_file = dist.get_node_local_rank() < 2
if sees_the_file:
    dist.broadcast_object_list([{"step": 7}], src=0)  # <- here
model(torch.randn(4, 8)).sum().backward()
print("finished")
