"""Only rank 0 has found a checkpoint, so its loop begins later, and it makes fewer steps."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
done = 3 if dist.get_rank() == 0 else 0
for epoch in range(done, 6):
    model(torch.full((2, 4), float(epoch))).sum().backward()  # <- here
dist.barrier()  # <- here
