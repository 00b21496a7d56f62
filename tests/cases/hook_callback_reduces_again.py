"""Callbacks that wait for collectives of their own take up all of gloo's threads."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")


def again(future):
    dist.all_reduce(torch.ones(1))  # <- here
    return future.value()


# A callback on a Future that is complete would run here, so these calls must take a while.
large = torch.zeros(25_000_000)
works = [dist.all_reduce(large, async_op=True) for _ in range(4)]
futures = [work.get_future().then(again) for work in works]
dist.barrier()
print("finished")
