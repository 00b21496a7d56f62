"""Healthy: rank 0 waits for a process pool whose workers download shards slowly."""

import os
import socket
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))
PORT = int(os.environ.get("PORT", "29752"))


def serve(answer):
    listener = socket.create_server(("127.0.0.1", PORT))
    while True:
        threading.Thread(target=answer, args=listener.accept()[:1]).start()


def answer(line):
    for _ in range(int(LULL)):
        time.sleep(1)
        line.sendall(bytes(200))
    line.close()


def fetch(_):
    return len(socket.create_connection(("127.0.0.1", PORT)).makefile("rb").read())


if sys.argv[1:] == ["serve"]:
    serve(answer)
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(fetch, range(2)))
dist.barrier()
print("finished")
dist.destroy_process_group()
