"""Rank 1 waits on a queue while its peers train: `status` should single it out, at its line."""

import os
import queue
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def train(rank, size):
    dist.init_process_group("gloo", rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    print(f"ready {rank} {os.getpid()}\n", end="", flush=True)
    for step in range(10):
        if rank == 1 and step == 3:
            queue.Queue().get()
        model(torch.randn(2, 4)).sum().backward()


if __name__ == "__main__":
    if "--spawn" in sys.argv:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29611")
        mp.spawn(train, args=(3,), nprocs=3)
    else:
        train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
