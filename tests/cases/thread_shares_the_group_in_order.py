"""The twin of async_save_shares_group: a thread's call and the main one's pair up, late."""

import os
import threading
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
if dist.get_rank() == 0:
    until = time.monotonic() + float(os.environ["LULL"])
    while time.monotonic() < until:
        torch.save(torch.ones(10_000), "part.pt")
        time.sleep(0.5)
issued = threading.Event()


def save():
    work = dist.all_reduce(torch.ones(1), async_op=True)
    issued.set()
    work.wait()


thread = threading.Thread(target=save)
thread.start()
issued.wait()
dist.barrier()
thread.join()
print("finished")
