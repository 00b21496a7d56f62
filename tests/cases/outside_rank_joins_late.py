"""Healthy: the last rank is a server on this host, outside the job, that still loads its model.

python outside_rank_joins_late.py serve &      # then two launched ranks
"""

import os
import sys
import time

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))
URL = "tcp://127.0.0.1:" + os.environ.get("PORT", "29702")

serves = sys.argv[1:] == ["serve"]
if serves:
    time.sleep(LULL)
os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
dist.init_process_group("gloo", URL, world_size=3, rank=2 if serves else int(os.environ["RANK"]))
dist.barrier()
if dist.get_rank() == 0:
    print("finished")
dist.destroy_process_group()
