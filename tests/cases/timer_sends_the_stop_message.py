"""Healthy: both ranks wait in recv, and a timer on rank 0 sends the message that frees them."""

import os
import threading

import torch
import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))

dist.init_process_group("gloo")
message = torch.zeros(1)
if dist.get_rank() == 0:
    threading.Timer(LULL, dist.send, (torch.ones(1), 1)).start()
    dist.recv(message, 1)
else:
    dist.recv(message, 0)
    dist.send(message, 0)
dist.barrier()
print("finished")
dist.destroy_process_group()
