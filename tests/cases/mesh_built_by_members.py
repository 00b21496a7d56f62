"""Each part's DeviceMesh is built only by the ranks that belong to it."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

dist.init_process_group("gloo")
placement = {"vision": [[0]], "language": [[1], [2]]}
for ranks in placement.values():
    if [dist.get_rank()] not in ranks:  # <- here
        continue  # <- here
    mesh = DeviceMesh("cpu", ranks, mesh_dim_names=("stage", "data"))  # <- here
everyone = dist.new_group()
dist.all_reduce(torch.ones(1), group=mesh.get_group("stage"))
dist.barrier(everyone)
print("finished")
