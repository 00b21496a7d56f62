"""Healthy: environment workers behind pipes each take many answers for one reset."""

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
    while line.recv(16):
        time.sleep(1)
        line.sendall(b"frame")


def environment(pipe):
    line = socket.create_connection(("127.0.0.1", PORT))
    pipe.recv()
    for _ in range(int(LULL)):
        line.sendall(b"noop")
        line.recv(16)
    pipe.send("ready")


if sys.argv[1:] == ["serve"]:
    serve(answer)
dist.init_process_group("gloo")
ours, theirs = multiprocessing.Pipe()
multiprocessing.Process(target=environment, args=(theirs,)).start()
ours.send("reset")
ours.recv()
dist.barrier()
print("finished")
dist.destroy_process_group()
