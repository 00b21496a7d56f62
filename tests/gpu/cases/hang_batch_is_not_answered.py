"""Three stages pass tensors on in batches, and the last stops one step early.

Expect: collective-mismatch
Ranks: 3
Says: send to rank 2
"""

import torch.distributed as dist
from common import data, finish, join

rank = join()
ours, theirs = data(), data()
for step in range(3 if rank == 2 else 4):
    messages = [dist.P2POp(dist.isend, ours, rank + 1)] if rank < 2 else []
    messages += [dist.P2POp(dist.irecv, theirs, rank - 1)] if rank else []
    for receipt in dist.batch_isend_irecv(messages):  # <- here
        receipt.wait()
    theirs.sum().item()
dist.barrier()
finish()
