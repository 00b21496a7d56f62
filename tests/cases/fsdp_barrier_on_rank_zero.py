"""Under FSDP, rank 0 adds a barrier while its peer gathers the next step's parameters."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
model = fully_shard(torch.nn.Linear(8, 8), mesh=init_device_mesh("cpu", (2,)))
for step in range(4):
    model(torch.randn(2, 8)).sum().backward()
    if dist.get_rank() == 0 and step == 1:
        dist.barrier()  # <- here
