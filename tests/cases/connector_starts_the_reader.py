"""Healthy: a thread waits for a greeting, and then starts the thread that fills the queue."""

import os
import queue
import socket
import sys
import threading
import time

import torch
import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))
PORT = int(os.environ.get("PORT", "29752"))


def serve(answer):
    listener = socket.create_server(("127.0.0.1", PORT))
    while True:
        threading.Thread(target=answer, args=listener.accept()[:1]).start()


def answer(line):
    time.sleep(LULL)
    line.sendall(b"ready")


def connect(reader):
    socket.create_connection(("127.0.0.1", PORT)).recv(16)
    reader.start()


if sys.argv[1:] == ["serve"]:
    serve(answer)
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    batches = queue.Queue()
    reader = threading.Thread(target=batches.put, args=(torch.ones(1),))
    threading.Thread(target=connect, args=(reader,)).start()
    batches.get()
dist.barrier()
print("finished")
dist.destroy_process_group()
