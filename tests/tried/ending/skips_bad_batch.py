"""Rank 1 skips a batch whose loss is not finite, so it reaches the barrier one step early."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
batches = torch.randn(6, 8, 4)
if dist.get_rank() == 1:
    batches[3] = torch.nan
for batch in batches:
    loss = model(batch).sum()
    if not loss.isfinite():  # <- here
        continue
    loss.backward()
dist.barrier()
