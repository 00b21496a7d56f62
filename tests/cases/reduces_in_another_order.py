"""Each rank goes through its statistics in the order in which it first met them."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
sizes = {"counts": 64, "loss": 4} if dist.get_rank() == 1 else {"loss": 4, "counts": 64}
for name in sizes:
    dist.all_reduce(torch.ones(sizes[name]))  # <- here
print("finished")
