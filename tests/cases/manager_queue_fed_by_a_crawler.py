"""Healthy: rank 0 waits on a manager's queue for a child that pages through a listing."""

import multiprocessing
import os
import socket
import sys
import threading
import time

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))
PORT = int(os.environ.get("PORT", "29752"))


def serve(answer):
    listener = socket.create_server(("127.0.0.1", PORT))
    while True:
        threading.Thread(target=answer, args=listener.accept()[:1]).start()


def answer(line):
    time.sleep(1)
    line.sendall(b"page")
    line.close()


def page():
    with socket.create_connection(("127.0.0.1", PORT)) as line:
        return line.recv(16)


def crawl(results):
    results.put([page() for _ in range(int(LULL))])


if sys.argv[1:] == ["serve"]:
    serve(answer)
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    with multiprocessing.Manager() as manager:
        results = manager.Queue()
        multiprocessing.Process(target=crawl, args=(results,)).start()
        results.get()
dist.barrier()
print("finished")
dist.destroy_process_group()
