"""Rank 0 has one batch more, on the backend that torch 2.14 has and does not record.

Expect: collective-mismatch
With: TORCH_DIST_USE_NCCL2=1
"""

import torch.distributed as dist
from common import data, finish, join, training

rank = join()
model, optimizer = training()
for step in range(6 if rank == 0 else 5):
    loss = model(data()).sum()
    loss.backward()
    optimizer.step()
    loss.item()  # <- here
dist.barrier()
finish()
