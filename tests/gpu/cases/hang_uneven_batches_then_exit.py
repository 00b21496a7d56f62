"""Rank 0 has one batch more, and rank 1 ends in good order.

Expect: rank-left
Proven: yes
"""

import torch.distributed as dist
from common import data, join, training

rank = join()
model, optimizer = training()
for step in range(6 if rank == 0 else 5):
    loss = model(data()).sum()
    loss.backward()
    optimizer.step()
    loss.item()
dist.destroy_process_group()  # <- here
