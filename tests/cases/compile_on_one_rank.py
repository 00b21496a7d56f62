"""Healthy: rank 0 compiles one shape after another while rank 1 waits."""

import os
import time

import torch
import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
deadline, width = time.monotonic() + LULL, 2
while rank == 0 and time.monotonic() < deadline:
    torch.compiler.reset()
    model = torch.compile(
        torch.nn.Linear(width, 4), backend=os.environ.get("COMPILER", "aot_eager")
    )
    model(torch.randn(3, width)).sum().backward()
    width += 1
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
