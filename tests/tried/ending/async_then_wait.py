"""Only rank 0 posts a reduction of its metrics, and then waits for it with no timeout."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(4))
if dist.get_rank() == 0:
    work = dist.all_reduce(torch.ones(1), async_op=True)
    work.wait()  # <- here
dist.barrier()
