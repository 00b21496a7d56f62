"""Two stages swap tensors in a batch, and rank 1's has grown.

Expect: collective-mismatch
Says: rank 1 sends 512 bytes where rank 0 expects 256
"""

import torch
import torch.distributed as dist
from common import data, finish, join

rank = join()
ours, theirs = torch.ones(4 + 4 * rank, 16, device="cuda"), data()
messages = [dist.P2POp(dist.isend, ours, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
for receipt in dist.batch_isend_irecv(messages):  # <- here
    receipt.wait()
finish()
