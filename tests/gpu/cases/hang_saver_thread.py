"""Each rank saves in a thread, and rank 1's never comes to their barrier.

Expect: rank-blocked
Blame: 1
"""

import threading

import torch.distributed as dist
from common import finish, join


def save():
    if rank == 1:
        threading.Event().wait()
    dist.barrier(side)


rank = join()
side = dist.new_group(backend="gloo")
saver = threading.Thread(target=save)
saver.start()
saver.join()  # <- here
finish()
