"""Ranks run out of batches inside model.join(), and the last batch of rank 0 is slow to arrive."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
model = torch.nn.parallel.DistributedDataParallel(layers)
with model.join():
    for step in range(6 - rank):
        if step == 5:
            time.sleep(float(os.environ.get("LULL", "40")))
        model(torch.randn(8, 4)).sum().backward()
dist.destroy_process_group()
print("finished")
