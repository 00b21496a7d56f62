"""Rank 1 waits on an empty queue, while a heartbeat thread polls its all_reduce on a side group."""

import queue
import threading
import time

import torch
import torch.distributed as dist


def heartbeat():
    while True:
        work = dist.all_reduce(torch.ones(1), group=side, async_op=True)
        while not work.is_completed():
            time.sleep(0.05)
        time.sleep(1)


dist.init_process_group("gloo")
side = dist.new_group()
threading.Thread(target=heartbeat, daemon=True).start()
if dist.get_rank() == 1:
    queue.Queue().get()  # <- here
dist.barrier()
