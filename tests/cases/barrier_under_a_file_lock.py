"""Rank 0 enters a barrier while it holds the file lock that rank 1 needs."""

import fcntl

import torch.distributed as dist

dist.init_process_group("gloo")
lock = open("cache.lock", "w")
if dist.get_rank() == 0:
    fcntl.flock(lock, fcntl.LOCK_EX)
dist.barrier()
fcntl.flock(lock, fcntl.LOCK_EX)  # <- here
dist.barrier()
