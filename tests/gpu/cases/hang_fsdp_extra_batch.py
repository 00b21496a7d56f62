"""Under FSDP2, rank 0 has one batch more.

Expect: collective-mismatch
Proven: yes
"""

import torch.distributed as dist
from common import data, finish, join, sharded

rank = join()
model = sharded()
for step in range(4 if rank == 0 else 3):
    loss = model(data()).sum()  # <- here
    loss.backward()
    loss.item()
dist.barrier()
finish()
