"""An endless stream never rewinds its file counter, so after one pass it spins without yielding."""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

FIXED = os.environ.get("FIXED") == "1"
FILES = [torch.randn(6, 4, 8) for _ in range(3)]


def stream(rank, size, resume_at=0):
    position = resume_at
    while True:  # <- here
        while position < len(FILES):  # <- here
            yield from FILES[position][rank::size]
            position += 1
        if FIXED:  # <- here
            position = 0


def main():
    dist.init_process_group("gloo")
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = stream(dist.get_rank(), dist.get_world_size())
    for _ in range(20):
        batch = next(batches)  # <- here
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    print("finished")
    dist.destroy_process_group()


main()
