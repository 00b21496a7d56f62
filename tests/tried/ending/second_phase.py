"""The group is destroyed after pretraining and made again; rank 0 exports the model in between."""

import os
import time

import torch
import torch.distributed as dist

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(4))
dist.destroy_process_group()
if rank == 0:
    time.sleep(float(os.environ.get("LULL", "40")))
dist.init_process_group("gloo", f"file://{os.getcwd()}/phase2", rank=rank, world_size=size)
dist.all_reduce(torch.ones(4))
dist.destroy_process_group()
print("finished")
