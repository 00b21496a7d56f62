"""After a call of each kind, rank 1 sleeps, and rank 0 issues several that stay pending.

Expect: rank-blocked
Blame: 1
"""

import time

import torch
import torch.distributed as dist
from common import data, join, training


def swap():
    messages = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, y, 1 - rank)]
    return dist.batch_isend_irecv(messages)


rank = join()
x, y, both = data(), data(), torch.ones(8, 16, device="cuda")
model, _ = training()
dist.barrier()
dist.all_gather([x, both], both.clone() if rank else x.clone())  # It is uneven, and so coalesced.
dist.recv(x, 0) if rank else dist.send(x, 1)
dist.send(x, 0) if rank else dist.recv(x, 1)
for receipt in swap():
    receipt.wait()
later = None if rank else dist.irecv(x, 1)
dist.all_reduce(x)  # It finishes before the receive does.
if rank == 1:
    time.sleep(3600)  # <- here
receipts = swap()
with dist._coalescing_manager():
    dist.all_reduce(x)
    dist.all_reduce(both)
model(x).sum().backward()
x.sum().item()
