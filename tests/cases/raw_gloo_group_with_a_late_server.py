"""Healthy: rank 0 broadcasts weights on a raw gloo group to an inference server that is late."""

import os
import sys
import time

import torch
import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))
PORT = int(os.environ.get("PORT", "29752"))


def connect(rank):
    store = dist.TCPStore("127.0.0.1", PORT, 2, is_master=rank == 1)
    return dist.ProcessGroupGloo(store, rank, 2)


if sys.argv[1:] == ["serve"]:
    group = connect(1)
    time.sleep(LULL)
    group.allreduce([torch.ones(4)]).wait()
    sys.exit()
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    group = connect(0)
    group.allreduce([torch.ones(4)]).wait()
dist.barrier()
print("finished")
dist.destroy_process_group()
