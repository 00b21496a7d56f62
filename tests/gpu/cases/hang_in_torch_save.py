"""Rank 0 has one batch more, and saves; torch.save holds the GIL as it waits for the GPU.

Expect: collective-mismatch
Says: holds the GIL
Needs: NVML
"""

import torch
import torch.distributed as dist
from common import data, finish, join, training

rank = join()
model, optimizer = training()
for step in range(6 if rank == 0 else 5):
    loss = model(data()).sum()
    loss.backward()  # <- here
    optimizer.step()
if rank == 0:
    torch.save(model.state_dict(), "model.pt")
dist.barrier()
finish()
