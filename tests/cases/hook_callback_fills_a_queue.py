"""A DDP hook's callback puts statistics into a queue that nobody drains."""

import queue
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank, model = dist.get_rank(), DistributedDataParallel(torch.nn.Linear(4, 4))
norms = queue.Queue(maxsize=2)


def done(future):
    if rank == 0:
        norms.put(future.value()[0].norm())  # <- here
    return future.value()[0]


def hook(_, bucket):
    time.sleep(0.5 * rank)  # A callback on a Future that is complete would run in this thread.
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(done)


model.register_comm_hook(None, hook)
for _ in range(4):
    model(torch.ones(2, 4)).sum().backward()
print("finished")
