"""Rank 1's queue is never filled, while another method of its trainer touches a heartbeat file."""

import queue
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist


class Trainer:
    def __init__(self):
        self.batches, self.step = queue.Queue(), 0
        threading.Thread(target=self.heartbeat, daemon=True).start()

    def heartbeat(self):
        while True:
            Path(f"alive{dist.get_rank()}").write_text(str(self.step))
            time.sleep(1)

    def fit(self):
        if dist.get_rank() == 0:
            self.batches.put(torch.ones(1))
        dist.all_reduce(self.batches.get())  # <- here


dist.init_process_group("gloo")
Trainer().fit()
