"""Rank 1 and its saver thread each hold the lock that the other needs, beside a heartbeat file."""

import threading
import time
from pathlib import Path

import torch.distributed as dist


def save():
    with disk:
        time.sleep(1)
        model.acquire()


def heartbeat():
    while True:
        Path(f"alive{dist.get_rank()}").write_text(str(time.time()))
        time.sleep(1)


dist.init_process_group("gloo")
model, disk = threading.Lock(), threading.Lock()
threading.Thread(target=heartbeat, daemon=True).start()
if dist.get_rank() == 1:
    with model:
        threading.Thread(target=save, daemon=True).start()
        time.sleep(0.5)
        disk.acquire()  # <- here
dist.barrier()
