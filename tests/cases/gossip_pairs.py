"""Ranks are paired anew each round, and each one calls new_group for its own pair only."""

import os
import random

import torch
import torch.distributed as dist

FIXED = os.environ.get("FIXED") == "1"


def own_group(pairs, rank):
    if FIXED:
        groups = [dist.new_group(pair) for pair in pairs]
        return next(group for group, pair in zip(groups, pairs) if rank in pair)
    return dist.new_group(next(pair for pair in pairs if rank in pair))  # <- here


def main():
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for turn in range(8):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        order = random.Random(turn).sample(range(size), size)
        group = own_group([order[at : at + 2] for at in range(0, size, 2)], rank)  # <- here
        for parameter in model.parameters():
            dist.all_reduce(parameter.data, group=group)
            parameter.data /= dist.get_world_size(group)
        dist.barrier()
    print("finished")
    dist.destroy_process_group()


main()
