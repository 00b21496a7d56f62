"""Two stages swap tensors in good order while they train; in validation both receive first.

Expect: collective-mismatch
Blame: 0 1
Says: rank 0 waits in recv from rank 1
"""

import torch.distributed as dist
from common import data, finish, join

rank = join()
peer = 1 - rank
ours, theirs = data(), data()
for step in range(5):
    if rank == 0:
        dist.send(ours, peer)
    dist.recv(theirs, peer)
    if rank == 1:
        dist.send(ours, peer)
    theirs.sum().item()

dist.recv(theirs, peer)  # <- here
dist.send(ours, peer)
theirs.sum().item()
finish()
