"""Healthy: rank 0 waits for a child that is stuck for good, until a timer kills the child."""

import multiprocessing
import os
import threading

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))


def grade():
    threading.Event().wait()


dist.init_process_group("gloo")
if dist.get_rank() == 0:
    grader = multiprocessing.Process(target=grade)
    grader.start()
    threading.Timer(LULL, grader.kill).start()
    grader.join()
dist.barrier()
print("finished")
dist.destroy_process_group()
