"""In a mesh, rank 3 skips its row's all_reduce, and goes on to a barrier.

Expect: collective-mismatch
Ranks: 4
"""

import torch.distributed as dist
from common import data, finish, join
from torch.distributed.device_mesh import init_device_mesh

rank = join()
mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("data", "tensor"))
x = data()
for step in range(3):
    if (rank, step) != (3, 2):
        dist.all_reduce(x, group=mesh.get_group("tensor"))  # <- here
    dist.all_reduce(x, group=mesh.get_group("data"))
    x.sum().item()
dist.barrier()
finish()
