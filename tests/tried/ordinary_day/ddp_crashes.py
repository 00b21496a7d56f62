"""Run: safelaunch --devices 2 ddp_crashes.py CASE.

CASE is assert, chained, exit, loader, future, own_connection, weights, all, logged, barrier,
slow_cleanup or bad_cleanup.
"""

import logging
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

case = sys.argv[1]


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"image": 1}["label"]


def save():
    open("missing/last.ckpt", "w").close()


def step(model):
    if case == "chained":
        try:
            save()
        except OSError as error:
            raise RuntimeError("could not save") from error
    if case == "exit":
        sys.exit("no such data set: imagenet")
    if case == "loader":
        list(torch.utils.data.DataLoader(Rows(), num_workers=1))
    if case == "future":
        ThreadPoolExecutor().submit(save).result()
    if case == "own_connection":
        raise ConnectionResetError(104, "Connection reset by peer")
    if case == "weights":
        model.load_state_dict(torch.nn.Linear(3, 2).state_dict())
    assert model.module.weight.shape[0] == 7


def main():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    for number in range(4):
        print(f"rank {rank} step {number}")
        if number == 1 and case == "all":
            raise ValueError(f"loss is nan on rank {rank}")
        if number == 1 and rank == 1:
            step(model)
        model(torch.randn(8, 4)).sum().backward()


dist.init_process_group("gloo")
rank = dist.get_rank()
try:
    main()
except Exception:
    if case == "logged":
        logging.exception("training failed")
        sys.exit(3)
    raise
finally:
    if case == "barrier":
        dist.barrier()
    dist.destroy_process_group()
    if case == "slow_cleanup" and rank == 1:
        time.sleep(8)  # as when an experiment tracker uploads the run
    if case == "bad_cleanup":
        save()
