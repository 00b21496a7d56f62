"""The ranks ignore SIGHUP, and rank 0 gets one at the start of a long wait for data."""

import os
import signal
import time

import torch
import torch.distributed as dist

signal.signal(signal.SIGHUP, signal.SIG_IGN)
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 0:
    os.kill(os.getpid(), signal.SIGHUP)
    time.sleep(float(os.environ.get("LULL", "40")))
dist.all_reduce(torch.ones(4))
dist.destroy_process_group()
print("finished")
