"""Healthy: rank 0 waits for a POSIX lock that another job holds."""

import fcntl
import os
import sys
import time

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))

lock = open("cache.lock", "w")
if sys.argv[1:] == ["serve"]:
    fcntl.lockf(lock, fcntl.LOCK_EX)
    time.sleep(LULL + 5)
    sys.exit()
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    fcntl.lockf(lock, fcntl.LOCK_EX)
dist.barrier()
print("finished")
dist.destroy_process_group()
