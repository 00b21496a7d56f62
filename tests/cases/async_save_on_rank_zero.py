"""Only rank 0 starts an asynchronous checkpoint, which needs every rank."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

dist.init_process_group("gloo")
saving = dist.new_group()
if dist.get_rank() == 0:
    future = dcp.async_save({"w": torch.ones(8)}, checkpoint_id="saved", process_group=saving)
    future.result()  # <- here
dist.barrier()
