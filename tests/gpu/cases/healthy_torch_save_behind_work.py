"""torch.save holds the GIL on rank 0 while it waits for long GPU work.

Expect: finished
"""

import torch
import torch.distributed as dist
from common import LULL, finish, join, training, work

rank = join()
model, _ = training()
if rank == 0:
    work(LULL)
    torch.save(model.state_dict(), "model.pt")
dist.barrier()
finish()
