"""A worker of rank 1's DataLoader is stuck, while NCCL's keep-alives go on.

Expect: loader-stuck
Blame: 1
With: GPU_LAB_NCCL_THREADS=1
"""

import threading

import torch
import torch.distributed as dist
from common import data, finish, join


class Items:
    def __len__(self):
        return 9

    def __getitem__(self, index):
        if (rank, index) == (1, 5):
            threading.Event().wait()  # <- here
        return index


rank = join()
for _ in torch.utils.data.DataLoader(Items(), num_workers=1):
    dist.all_reduce(x := data())
    x.sum().item()
finish()
