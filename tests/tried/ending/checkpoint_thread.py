"""A thread saves over its own group while the main threads wait in a cycle that the save breaks."""

import os
import threading
import time

import torch
import torch.distributed as dist


def save():
    time.sleep(float(os.environ.get("LULL", "40")))
    dist.barrier(group=saving)


dist.init_process_group("gloo")
saving = dist.new_group()
dist.all_reduce(torch.ones(4))
if dist.get_rank() == 0:
    threading.Thread(target=save).start()
else:
    dist.barrier(group=saving)
dist.all_reduce(torch.ones(4))
dist.destroy_process_group()
print("finished")
