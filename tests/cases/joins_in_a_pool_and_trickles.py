"""A pool's thread has joined the group and rests, while the first thread slowly writes a file."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

pool = ThreadPoolExecutor(1)
pool.submit(dist.init_process_group, "gloo").result()
with open(f"rows{dist.get_rank()}", "wb", buffering=0) as file:
    for _ in range(int(os.environ["LULL"]) * 2):
        file.write(b"row\n")
        time.sleep(0.5)
dist.barrier()
print("finished")
