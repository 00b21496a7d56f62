"""Rank 0 alone saves a distributed checkpoint, whose all_gather meets one of FSDP2's.

Expect: collective-mismatch
Blame: 0
Says: a distributed checkpoint needs every rank
"""

import torch.distributed.checkpoint as checkpoint
from common import data, finish, join, sharded

rank = join()
model = sharded()
for step in range(4):
    loss = model(data()).sum()
    loss.backward()
    loss.item()
    if rank == 0 and step == 2:
        checkpoint.save(model.state_dict(), checkpoint_id="saved")  # <- here
finish()
