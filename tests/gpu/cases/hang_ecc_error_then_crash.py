"""GPU 1 has an uncorrected ECC error, and its rank dies of it.

Expect: gpu-fault
Blame: 1
With: GPU_LAB_HANG=1@2 GPU_LAB_XID=48
Says: 1 uncorrected ECC error
Needs: NVML
"""

import os

import torch.distributed as dist
from common import data, finish, join

rank = join()
dist.all_reduce(data())
if rank == 1:
    os.abort()  # as torch's watchdog does on a CUDA error
finish()
