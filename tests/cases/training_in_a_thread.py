"""Healthy: the training loop runs in a thread, and the main thread waits for it to be done."""

import os
import threading
import time

import torch
import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))


def train():
    for _ in range(int(LULL * 2)):
        dist.all_reduce(torch.ones(4))
        time.sleep(0.5)
    done.set()


dist.init_process_group("gloo")
done = threading.Event()
threading.Thread(target=train).start()
done.wait()
dist.barrier()
print("finished")
dist.destroy_process_group()
