"""Rank 1 finishes, but a thread that is no daemon never does."""

import threading

import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
if rank == 1:
    threading.Thread(target=threading.Event().wait).start()
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
