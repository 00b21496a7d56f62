"""Rank 1 joins a thread whose send nobody receives, beside a heartbeat on a side group."""

import threading
import time

import torch
import torch.distributed as dist


def heartbeat():
    while True:
        dist.all_reduce(torch.ones(1), group=side)
        time.sleep(0.5)


dist.init_process_group("gloo")
side = dist.new_group()
threading.Thread(target=heartbeat, daemon=True).start()
if dist.get_rank() == 1:
    sender = threading.Thread(target=dist.send, args=(torch.ones(1), 0))
    sender.start()
    sender.join()  # <- here
dist.barrier()
