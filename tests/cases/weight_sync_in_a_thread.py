"""Healthy: rank 0 joins a thread that sends weights to a busy server outside the job.

The second group is made as OpenRLHF, verl and SGLang make theirs. Start the server first:
    python weight_sync_in_a_thread.py serve &
"""

import os
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

LULL = float(os.environ.get("LULL", "25"))
PORT = int(os.environ.get("PORT", "29701"))


def weight_sync_group(rank):
    timeout = timedelta(minutes=30)
    store = dist.PrefixStore("sync", dist.TCPStore("127.0.0.1", PORT, 2, rank == 0, timeout))
    group, _ = c10d._new_process_group_helper(
        2, rank, [], dist.Backend("gloo"), store, group_name="sync", timeout=timeout
    )
    c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
    return group


weights = torch.ones(1024)
if sys.argv[1:] == ["serve"]:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    group = weight_sync_group(1)
    time.sleep(LULL)  # finishes the generation in flight
    dist.broadcast(weights, src=0, group=group)
    sys.exit()

dist.init_process_group("gloo")
dist.all_reduce(weights)
if dist.get_rank() == 0:
    sender = threading.Thread(target=dist.broadcast, args=(weights, 0, weight_sync_group(0)))
    sender.start()
    sender.join()
dist.barrier()
if dist.get_rank() == 0:
    print("finished")
dist.destroy_process_group()
