"""Rank 1's environment has exited, but the rank still holds both ends of the pipe."""

import multiprocessing

import torch.distributed as dist


def environment(pipe):
    pipe.recv()


dist.init_process_group("gloo")
if dist.get_rank() == 1:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=environment, args=(theirs,)).start()
    ours.send("step")
    ours.recv()  # <- here
dist.barrier()
