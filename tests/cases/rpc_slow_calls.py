"""Healthy: rank 1 makes one slow remote call after another, and next to no CPU is used."""

import os
import time

from torch.distributed import rpc

LULL = float(os.environ.get("LULL", "25"))

rank = int(os.environ["RANK"])
rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2)
for _ in range(int(LULL) * rank):
    rpc.rpc_sync("worker0", time.sleep, args=(1,))
rpc.shutdown()
print("finished")
