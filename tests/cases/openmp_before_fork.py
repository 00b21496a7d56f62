"""The parent has used OpenMP; the forked producer's first large tensor operation never returns."""

import multiprocessing

import torch
import torch.distributed as dist


def produce(queue):
    for _ in range(4):
        queue.put(torch.ones(600, 600).exp().mean().item())  # <- here


torch.set_num_threads(2)
dist.init_process_group("gloo")
table = torch.ones(600, 600).exp()
queue = multiprocessing.Queue()
multiprocessing.Process(target=produce, args=(queue,), daemon=True).start()  # <- here
for _ in range(4):
    dist.all_reduce(torch.tensor(queue.get()))
print("finished")
