"""Every rank polls a server that answers "loading" for ever."""

import os
import socket
import sys
import threading
import time

import torch.distributed as dist

PORT = int(os.environ.get("PORT", "29752"))


def serve(answer):
    listener = socket.create_server(("127.0.0.1", PORT))
    while True:
        threading.Thread(target=answer, args=listener.accept()[:1]).start()


def answer(line):
    line.sendall(b"loading")
    line.close()


def is_ready():
    with socket.create_connection(("127.0.0.1", PORT)) as line:  # <- here
        return line.recv(16) == b"ready"  # <- here


if sys.argv[1:] == ["serve"]:
    serve(answer)
dist.init_process_group("gloo")
while not is_ready():  # <- here
    time.sleep(1)  # <- here
dist.barrier()
