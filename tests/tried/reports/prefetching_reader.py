"""Forked loader workers inherit a module's thread pool without its threads, and wait on it."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, IterableDataset

FIXED = os.environ.get("FIXED") == "1"
POOL = ThreadPoolExecutor(2)  # <- here


class Prefetched(IterableDataset):
    def __init__(self, paths):
        self.paths = paths

    def __iter__(self):
        for read in [POOL.submit(torch.load, path) for path in self.paths]:
            yield read.result()  # <- here


class Plain(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return torch.load(self.paths[index])


def main():
    dist.init_process_group("gloo")
    paths = [Path(f"sample{dist.get_rank()}-{number}.pt") for number in range(16)]
    list(POOL.map(torch.save, [torch.randn(8) for _ in paths], paths))
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = Plain(paths) if FIXED else Prefetched(paths)
    loader = DataLoader(data, batch_size=4, num_workers=1, multiprocessing_context="fork")
    for batch in loader:  # <- here
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    print("finished")
    dist.destroy_process_group()


main()
