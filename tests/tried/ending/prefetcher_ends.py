"""The prefetch thread of rank 2 runs out of batches without saying so, and its consumer waits."""

import queue
import threading

import torch
import torch.distributed as dist


def prefetch(count):
    for _ in range(count):
        batches.put(torch.randn(8, 4))


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
batches = queue.Queue(2)
threading.Thread(target=prefetch, args=(3 if dist.get_rank() == 2 else 5,), daemon=True).start()
for _ in range(5):
    batch = batches.get()  # <- here
    model(batch).sum().backward()
