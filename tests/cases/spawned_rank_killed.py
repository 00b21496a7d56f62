"""The script starts its own ranks, and rank 2 gets SIGKILL."""

import os
import signal

import torch
import torch.distributed as dist


def train(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=3)
    dist.barrier()
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(torch.ones(4))


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, nprocs=3, start_method="fork")
