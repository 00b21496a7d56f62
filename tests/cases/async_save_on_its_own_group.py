"""The twin of async_save_shares_group: the thread has its own group, and waits long in it."""

import os
import threading
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
saving = dist.new_group()


def save():
    until = time.monotonic() + float(os.environ["LULL"]) * (dist.get_rank() == 0)
    while time.monotonic() < until:
        torch.save(torch.ones(10_000), "part.pt")
        time.sleep(0.5)
    dist.all_reduce(torch.ones(1), group=saving)
    if dist.get_rank() == 0:
        dist.barrier()


thread = threading.Thread(target=save)
thread.start()
if dist.get_rank() != 0:
    dist.barrier()
thread.join()
print("finished")
