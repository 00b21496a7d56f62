"""Healthy: a loader's worker reads its shard from a helper that delivers a few bytes a second."""

import os
import subprocess

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

LULL = float(os.environ.get("LULL", "25"))


class Shards(torch.utils.data.IterableDataset):
    def __iter__(self):
        command = f"for i in $(seq {int(LULL)}); do sleep 1; echo sample; done"
        helper = subprocess.Popen(command, shell=True, stdout=subprocess.PIPE)
        yield len(helper.stdout.read())


dist.init_process_group("gloo")
for batch in DataLoader(Shards(), num_workers=1):
    dist.all_reduce(batch)
dist.barrier()
print("finished")
dist.destroy_process_group()
