"""A kernel on rank 1 never ends while two stages pass messages.

Expect: transport-stuck
"""

import torch
import torch.distributed as dist
from common import data, finish, join

rank = join()
x = data()
for step in range(5):
    if (rank, step) == (1, 3):
        torch.cuda._sleep(2**62)
    dist.send(x, 1) if rank == 0 else dist.recv(x, 0)  # <- here
    x.sum().item()
finish()
