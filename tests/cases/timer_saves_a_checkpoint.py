"""Healthy: a timer on rank 1 joins the checkpoint that rank 0 is already saving."""

import os
import threading

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

LULL = float(os.environ.get("LULL", "25"))

dist.init_process_group("gloo")
state = {"weight": torch.ones(8)}
options = {"checkpoint_id": "saved", "process_group": dist.new_group()}
if dist.get_rank() == 0:
    dcp.save(state, **options)
else:
    threading.Timer(LULL, dcp.save, (state,), options).start()
dist.barrier()
print("finished")
dist.destroy_process_group()
