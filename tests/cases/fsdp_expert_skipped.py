"""Under FSDP, rank 1 has no token for the second expert, and does not run it."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(6, 6), torch.nn.Linear(6, 6)

    def forward(self, batch, uses_both):
        return self.second(self.first(batch)) if uses_both else self.first(batch)  # <- here


dist.init_process_group("gloo")
model, mesh = Experts(), init_device_mesh("cpu", (dist.get_world_size(),))
for part in (model.first, model.second, model):
    fully_shard(part, mesh=mesh)
for step in range(4):
    model(torch.randn(4, 6), (step, dist.get_rank()) != (2, 1)).sum().backward()  # <- here
print("finished")
