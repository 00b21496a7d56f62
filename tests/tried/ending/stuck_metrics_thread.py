"""Daemon threads that share metrics deadlock on their own group; training goes on."""

import os
import threading
import time

import torch
import torch.distributed as dist


def share_metrics():
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(4), group=metrics)
    dist.barrier(group=metrics)


dist.init_process_group("gloo")
metrics = dist.new_group()
threading.Thread(target=share_metrics, daemon=True).start()
dist.all_reduce(torch.ones(4))
if dist.get_rank() == 0:
    time.sleep(float(os.environ.get("LULL", "40")))
dist.all_reduce(torch.ones(4))
print("finished", flush=True)
dist.barrier()
os._exit(0)
