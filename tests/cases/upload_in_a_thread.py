"""Healthy: rank 0 waits for a thread that uploads at 80 KB a second."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()


def upload():
    server = socket.create_server(("127.0.0.1", 0))
    line = socket.create_connection(server.getsockname())
    store = server.accept()[0]
    for _ in range(int(LULL * 5)):
        line.sendall(bytes(16_000))
        store.recv(65_536)
        time.sleep(0.2)


if rank == 0:
    ThreadPoolExecutor().submit(upload).result()
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
