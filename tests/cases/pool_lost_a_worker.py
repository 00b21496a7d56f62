"""A worker of rank 0's pool is killed, so that map never returns."""

import multiprocessing
import os
import signal

import torch.distributed as dist


def tokenize(number):
    if number == 2:
        os.kill(os.getpid(), signal.SIGKILL)


dist.init_process_group("gloo")
if dist.get_rank() == 0:
    with multiprocessing.Pool(2) as pool:
        pool.map(tokenize, range(4))  # <- here
dist.barrier()
