"""Crashes on purpose: one rank's last batch has the wrong width.

safelaunch examples/crash.py --devices 3
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(8, 1))
for width in (8, 8, 7 if dist.get_rank() == 1 else 8):
    model(torch.randn(4, width)).sum().backward()
