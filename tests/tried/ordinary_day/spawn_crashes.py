"""Run: safelaunch spawn_crashes.py {raise,exit,pdb}."""

import sys
import tempfile

import torch
import torch.distributed as dist


def work(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    print(f"rank {rank} has started")
    try:
        dist.barrier()
        if rank == 1 and sys.argv[1] == "exit":
            sys.exit(3)
        if rank == 1 and sys.argv[1] == "pdb":
            breakpoint()
        if rank == 1 and sys.argv[1] == "raise":
            print({}["lr"])
        dist.all_reduce(torch.ones(1))
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (folder,), nprocs=2)
