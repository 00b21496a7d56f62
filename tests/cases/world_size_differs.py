"""Rank 1 has its own idea of the world size."""

import os

import torch.distributed as dist

rank = int(os.environ["RANK"])
size = 4 if rank == 1 else 3
dist.init_process_group("gloo", rank=rank, world_size=size)  # <- here
dist.barrier()
