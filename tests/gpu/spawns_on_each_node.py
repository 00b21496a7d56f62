"""One copy runs on each of two nodes, and spawns a rank for each of its two GPUs."""

import os

import torch
import torch.distributed as dist


def work(gpu, node):
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", rank=node * 2 + gpu, world_size=4)
    dist.all_reduce(torch.ones(4, device="cuda"))
    torch.cuda.synchronize()
    dist.destroy_process_group()
    print("finished")


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, (int(os.environ["RANK"]),), nprocs=2)
