"""The last two stages both receive first. The two before them only wait for those."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
dist.recv(torch.zeros(4), rank + 1 if rank < 3 else 2)  # <- here
print("finished")
