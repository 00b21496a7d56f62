"""Rank 0 has one batch more, reads no result, and so first waits in destroy_process_group.

Expect: rank-left
Proven: yes
"""

import torch.distributed as dist
from common import data, join, training

rank = join()
model, optimizer = training()
for step in range(6 if rank == 0 else 5):
    loss = model(data()).sum()
    loss.backward()  # <- here
    optimizer.step()
dist.destroy_process_group()
print("finished")
