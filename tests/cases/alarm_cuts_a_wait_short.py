"""Healthy: rank 0 waits for a grader that never answers, until its own alarm lets it go on."""

import os
import queue
import signal

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))


def give_up(*_):
    raise TimeoutError


dist.init_process_group("gloo")
if dist.get_rank() == 0:
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(int(LULL))
    try:
        queue.Queue().get()
    except TimeoutError:
        print("no grade")
dist.barrier()
print("finished")
dist.destroy_process_group()
