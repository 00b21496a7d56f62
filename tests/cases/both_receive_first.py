"""Both ranks receive before they send."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
dist.recv(torch.zeros(4), 1 - rank)  # <- here
dist.send(torch.ones(4), 1 - rank)
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
