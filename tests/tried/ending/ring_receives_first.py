"""Every rank of a ring receives before it sends."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
mine, theirs = torch.ones(4), torch.empty(4)
dist.barrier()
dist.recv(theirs, src=(rank - 1) % size)  # <- here
dist.send(mine, dst=(rank + 1) % size)
