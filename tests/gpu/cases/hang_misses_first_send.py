"""Rank 1 sleeps instead of sending, while a thread of NCCL's on rank 0 spins to connect.

Expect: rank-blocked
Blame: 1
With: GPU_LAB_NCCL_THREADS=1
"""

import time

import torch.distributed as dist
from common import data, finish, join

rank = join()
if rank == 1:
    time.sleep(3600)  # <- here
dist.recv(data(), 1)
finish()
