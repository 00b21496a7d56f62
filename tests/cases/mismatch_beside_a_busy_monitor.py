"""Rank 0 runs an extra all_reduce, while a monitor thread calls a helper every second."""

import subprocess
import threading
import time

import torch
import torch.distributed as dist


def monitor():
    while True:
        subprocess.run(["cat", "/proc/meminfo"], capture_output=True)
        time.sleep(1)


dist.init_process_group("gloo")
threading.Thread(target=monitor, daemon=True).start()
if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(1))  # <- here
dist.barrier()  # <- here
