"""The twin of hook_callback_fills_a_queue: the callback waits for a child that prints a little."""

import os
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank, model = dist.get_rank(), DistributedDataParallel(torch.nn.Linear(4, 4))
UPLOAD = "import sys, time\nfor _ in range(int(sys.argv[1])): print(flush=True); time.sleep(1)"


def done(future):
    if rank == 0 and step == 2:
        subprocess.run([sys.executable, "-c", UPLOAD, os.environ["LULL"]], check=True)
    return future.value()[0]


def hook(_, bucket):
    time.sleep(0.5 * rank)  # A callback on a Future that is complete would run in this thread.
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(done)


model.register_comm_hook(None, hook)
for step in range(4):
    model(torch.ones(2, 4)).sum().backward()
print("finished")
