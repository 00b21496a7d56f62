"""Rank 0 waits for a child whose output nobody reads."""

import subprocess

import torch.distributed as dist

dist.init_process_group("gloo")
if dist.get_rank() == 0:
    child = subprocess.Popen(["seq", "1000000"], stdout=subprocess.PIPE)
    child.wait()  # <- here
dist.barrier()
