"""Nine ways for ranks to part, chosen by name: each report's advice should be the true fix."""

import os
import sys
import threading

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = torch.nn.Linear(4, 4)
        self.extra = torch.nn.Linear(4, 4)

    def forward(self, x, use_extra=True):
        x = self.trunk(x)
        if use_extra:
            x = self.extra(x)
        return x.sum()


def unused():
    model = DDP(Net())
    for step in range(5):
        loss = model(torch.randn(2, 4), use_extra=(rank, step) != (1, 2))
        loss.backward()
        dist.barrier()


def fsdp():
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    model = Net()
    for module in (model.trunk, model.extra, model):
        fully_shard(module, mesh=mesh)
    for step in range(5):
        model(torch.randn(2, 4), use_extra=(rank, step) != (1, 2)).backward()


def resumed():
    model = DDP(Net())
    start = 3 if rank == 0 else 0
    for _epoch in range(start, 6):
        model(torch.randn(2, 4)).backward()
    dist.barrier()


def order():
    metrics = {"loss": torch.ones(()), "counts": torch.ones(3)}
    if rank == 1:
        metrics = dict(reversed(metrics.items()))
    for value in metrics.values():
        dist.all_reduce(value)


def caught():
    model = DDP(Net())
    for step in range(5):
        try:
            model(torch.randn(2, 7 if (rank, step) == (1, 2) else 4)).backward()
        except RuntimeError:
            continue
    dist.barrier()


def helper():
    import reporting

    reporting.log_mean(torch.ones(1))
    dist.barrier()


def pipeline():
    x = torch.ones(2)
    for step in range(4):
        if rank > 0:
            dist.recv(x, rank - 1)
        if rank == 0 and step == 2:
            threading.Event().wait()
        if rank < dist.get_world_size() - 1:
            dist.send(x, rank + 1)


def group():
    if rank != 1:
        pair = dist.new_group([0, 1])
        dist.all_reduce(torch.ones(1), group=pair)
    dist.barrier()


def thread():
    def train():
        model = DDP(Net())
        for _step in range(4 if rank == 0 else 3):
            model(torch.randn(2, 4)).backward()
        dist.barrier()

    worker = threading.Thread(target=train)
    worker.start()
    worker.join()


dist.init_process_group("gloo")
rank = int(os.environ["RANK"])
globals()[sys.argv[1]]()
