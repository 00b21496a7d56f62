"""Hides a rank test in front of a collective, for parts.py."""

import torch.distributed as dist


def log_mean(value):
    if dist.get_rank() != 0:
        return
    dist.all_reduce(value)
    print(value / dist.get_world_size())
