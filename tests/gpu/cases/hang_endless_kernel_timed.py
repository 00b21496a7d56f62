"""A kernel on rank 1 never ends, and the recorder knows when calls start.

Expect: transport-stuck
With: TORCH_NCCL_ENABLE_TIMING=1
Needs: NVML
"""

import torch
from common import data, finish, join, training

rank = join()
model, optimizer = training()
for step in range(10):
    if rank == 1 and step == 5:
        torch.cuda._sleep(2**62)  # <- here
    loss = model(data()).sum()
    loss.backward()
    optimizer.step()
    loss.item()
finish()
