"""A sweep gives each trial a deadline; the first trial deadlocks, and the second one works."""

import os
import subprocess
import sys
import time


def train(trial, rank):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{os.getcwd()}/trial{trial}", rank=rank, world_size=2)
    dist.all_reduce(torch.ones(4))
    if trial == 0 and rank == 0:
        dist.all_reduce(torch.ones(4))
    dist.barrier()
    dist.destroy_process_group()


def sweep():
    for trial in range(2):
        ranks = [subprocess.Popen([sys.executable, __file__, str(trial), rank]) for rank in "01"]
        deadline = time.monotonic() + float(os.environ.get("LULL", "40"))
        for process in ranks:
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
    assert all(process.returncode == 0 for process in ranks)
    print("finished")


if len(sys.argv) > 1:
    train(*map(int, sys.argv[1:]))
else:
    sweep()
