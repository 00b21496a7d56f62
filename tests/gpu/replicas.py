"""Two ranks bypass DDP's wrapper, so safelaunch must warn that their replicas differ.

Timeout: off
"""

import torch
from common import finish, join, training

rank = join()
model, optimizer = training()
for _ in range(10):
    optimizer.zero_grad()
    model.module(torch.rand(4, 16, device="cuda") + rank).sum().backward()
    optimizer.step()
finish()
