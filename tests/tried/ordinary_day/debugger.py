"""Run on a terminal: safelaunch --devices 2 debugger.py {all,one,loop,post_mortem,torch}."""

import pdb
import sys

import torch
import torch.distributed as dist

case = sys.argv[1]
dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(3 if case == "loop" else 1):
    if case in ("all", "loop") or (case == "one" and rank == 1):
        breakpoint()
    if case == "torch":
        dist.breakpoint(1)
    if case == "post_mortem":
        try:
            print({}["lr"])
        except KeyError:
            pdb.post_mortem()
            raise
    total = torch.ones(1)
    dist.all_reduce(total)
    print(f"rank {rank} finished step {step}")
dist.destroy_process_group()
