"""Rank 1 reduces in another order. Its peers finish the first call, and wait in the second."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
metrics = {"loss": torch.ones(()), "counts": torch.ones(3)}
for name in sorted(metrics, reverse=dist.get_rank() != 1):
    dist.all_reduce(metrics[name])  # <- here
