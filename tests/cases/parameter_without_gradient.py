"""One batch of rank 1's leaves a head unused, and DDP raises in the step after."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


class Heads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image = torch.nn.Linear(8, 1), torch.nn.Linear(8, 1)

    def forward(self, batch, has_images):
        return self.text(batch) + (self.image(batch) if has_images else 0)


dist.init_process_group("gloo")
model = DistributedDataParallel(Heads())
for step in range(6):
    model(torch.randn(4, 8), (step, dist.get_rank()) != (3, 1)).sum().backward()  # <- here
print("finished")
