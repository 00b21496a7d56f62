"""Hangs on purpose: ten batches over three ranks, so rank 0 has one more than the others.

safelaunch examples/hang.py --devices 3
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def train_epoch(model, batches):
    for batch in batches:
        loss = model(batch).square().mean()
        loss.backward()


def main():
    dist.init_process_group("gloo")
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    train_epoch(model, torch.randn(10, 4, 8)[dist.get_rank() :: dist.get_world_size()])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
