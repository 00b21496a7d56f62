"""A DDP hook hands its Future to a thread, which logs a few bytes before it reduces."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
model, pool = DistributedDataParallel(torch.nn.Linear(4, 4)), ThreadPoolExecutor(1)


def log_and_reduce(gradients, future):
    if dist.get_rank() == 0 and step == 2:
        with open("gradients.log", "w") as log:
            for _ in range(int(os.environ["LULL"])):
                print("a row", file=log, flush=True)
                time.sleep(1)
    dist.all_reduce(gradients)
    future.set_result(gradients / 2)


def hook(_, bucket):
    pool.submit(log_and_reduce, bucket.buffer(), future := torch.futures.Future())
    return future


model.register_comm_hook(None, hook)
for step in range(4):
    model(torch.ones(2, 4)).sum().backward()
print("finished")
