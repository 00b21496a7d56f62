"""The script was written for four ranks, and is launched with three."""

import os

import torch.distributed as dist

dist.init_process_group("gloo", rank=int(os.environ["RANK"]), world_size=4)  # <- here
dist.barrier()
