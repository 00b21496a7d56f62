"""async_save's thread and the main thread use one group, in another order on each rank."""

import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

dist.init_process_group("gloo")
model = torch.nn.Linear(8, 8)
for step in range(4):
    saving = dcp.async_save(model.state_dict(), checkpoint_id=f"step-{step}")  # <- here
    if dist.get_rank() == 0:
        time.sleep(1)  # writes the run's metadata
    dist.barrier()
    saving.result()
print("finished")
