"""A sweep starts trials with mp.spawn(join=False), and drops the one that misses its deadline."""

import os
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def train(rank, trial):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/trial{trial}", rank=rank, world_size=2)
    dist.all_reduce(torch.ones(4))
    if trial == 0 and rank == 0:
        dist.all_reduce(torch.ones(4))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    for trial in range(2):
        ranks = mp.spawn(train, args=(trial,), nprocs=2, join=False)
        deadline = time.monotonic() + float(os.environ.get("LULL", "40"))
        while not ranks.join(timeout=1):
            if time.monotonic() > deadline:
                for process in ranks.processes:
                    process.kill()
                    process.join()
                break
    assert all(process.exitcode == 0 for process in ranks.processes)
    print("finished")
