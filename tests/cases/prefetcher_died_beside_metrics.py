"""Rank 1's prefetch thread has died, while a metrics thread gets an answer every second."""

import os
import queue
import socket
import sys
import threading
import time

import torch
import torch.distributed as dist

PORT = int(os.environ.get("PORT", "29752"))


def serve(answer):
    listener = socket.create_server(("127.0.0.1", PORT))
    while True:
        threading.Thread(target=answer, args=listener.accept()[:1]).start()


def answer(line):
    while line.recv(64):
        line.sendall(b"ok")


def upload_metrics():
    line = socket.create_connection(("127.0.0.1", PORT))
    while True:
        line.sendall(b"memory=1")
        line.recv(16)
        time.sleep(1)


def prefetch():
    for _ in range(3 if dist.get_rank() == 1 else 9):
        batches.put(torch.ones(1))


if sys.argv[1:] == ["serve"]:
    serve(answer)
dist.init_process_group("gloo")
batches = queue.Queue()
threading.Thread(target=upload_metrics, daemon=True).start()
threading.Thread(target=prefetch, daemon=True).start()
for _ in range(9):
    dist.all_reduce(batches.get())  # <- here
