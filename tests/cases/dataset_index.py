"""A late rank finds the index that rank 0 has just cached, and returns before the barrier."""

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

FIXED = os.environ.get("FIXED") == "1"
INDEX = Path("index.json")


def read_index():
    if not FIXED and INDEX.exists():  # <- here
        return json.loads(INDEX.read_text())  # <- here
    if dist.get_rank() == 0 and not INDEX.exists():
        INDEX.write_text(json.dumps({f"part{number}": 4 for number in range(6)}))
    dist.barrier()  # <- here
    return json.loads(INDEX.read_text())


def main():
    dist.init_process_group("gloo")
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    time.sleep((0.5, 0, 2)[dist.get_rank() % 3])  # Nodes take unequal times to load their encoders.
    index = read_index()  # <- here
    for rows in index.values():
        optimizer.zero_grad()
        model(torch.randn(rows, 8)).square().mean().backward()
        optimizer.step()
    print("finished")
    dist.destroy_process_group()


main()
