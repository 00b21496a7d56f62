"""Healthy: rank 0 steps a simulator that answers over UDP once a second."""

import os
import socket
import sys
import time

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))
PORT = int(os.environ.get("PORT", "29752"))

line = socket.socket(type=socket.SOCK_DGRAM)
if sys.argv[1:] == ["serve"]:
    line.bind(("127.0.0.1", PORT))
    while True:
        _, sender = line.recvfrom(16)
        time.sleep(1)
        line.sendto(b"state", sender)
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    for _ in range(int(LULL) + 4):
        line.sendto(b"act", ("127.0.0.1", PORT))
        line.recvfrom(16)
dist.barrier()
print("finished")
dist.destroy_process_group()
