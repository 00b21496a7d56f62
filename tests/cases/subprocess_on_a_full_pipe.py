"""Rank 1 waits for a child whose output nobody reads."""

import subprocess

import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
if rank == 1:
    subprocess.Popen(["yes"], stdout=subprocess.PIPE).wait()  # <- here
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
