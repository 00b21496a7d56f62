"""Only rank 0 has read the checkpoint, so it comes to the evaluation before the others."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
global_step = 14 if dist.get_rank() == 0 else 0
for batch in torch.randn(30, 2, 4):
    model(batch).sum().backward()
    global_step += 1
    if global_step % 20 == 0:
        dist.barrier()  # <- here
print("finished")
