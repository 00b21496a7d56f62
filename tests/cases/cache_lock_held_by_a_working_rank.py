"""Healthy: one rank fills a cache slowly under a file lock, and the other waits for the lock."""

import fcntl
import os
import time

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))

dist.init_process_group("gloo")
with open("cache.lock", "w") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    if not os.path.exists("cache.bin"):
        with open("cache.bin", "wb", buffering=0) as cache:
            for _ in range(int(LULL)):
                cache.write(bytes(100))
                time.sleep(1)
dist.barrier()
print("finished")
dist.destroy_process_group()
