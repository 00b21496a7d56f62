"""Rank 0 has one batch more, and spins in loss.item().

Expect: collective-mismatch
Proven: yes
Says: rank 0 has more batches
"""

import torch.distributed as dist
from common import data, finish, join, training

rank = join()
model, optimizer = training()
for step in range(6 if rank == 0 else 5):
    loss = model(data()).sum()
    loss.backward()  # <- here
    optimizer.step()
    loss.item()
dist.barrier()
finish()
