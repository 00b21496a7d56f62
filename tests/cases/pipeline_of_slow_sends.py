"""Healthy: two pipeline stages pass one small microbatch a second, with no collective."""

import os
import time

import torch
import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))

dist.init_process_group("gloo")
batch = torch.zeros(4)
for _ in range(int(LULL) + 4):
    if dist.get_rank() == 0:
        time.sleep(1)
        operation = dist.P2POp(dist.isend, batch, 1)
    else:
        operation = dist.P2POp(dist.irecv, batch, 0)
    for work in dist.batch_isend_irecv([operation]):
        work.wait()
dist.barrier()
print("finished")
dist.destroy_process_group()
