"""Rank 1 computes before its first message, while a thread of NCCL's on rank 0 spins.

Expect: finished
With: GPU_LAB_NCCL_THREADS=1
"""

import torch.distributed as dist
from common import LULL, compute_in_one_call, data, finish, join

if join() == 1:
    compute_in_one_call(LULL)
    dist.send(data(), 0)
else:
    dist.recv(data(), 1)
finish()
