"""Rank 0's request is never answered, while a child process logs a line every second."""

import multiprocessing
import os
import socket
import sys
import threading
import time
from pathlib import Path

import torch.distributed as dist

PORT = int(os.environ.get("PORT", "29752"))


def serve(answer):
    listener = socket.create_server(("127.0.0.1", PORT))
    while True:
        threading.Thread(target=answer, args=listener.accept()[:1]).start()


def answer(line):
    threading.Event().wait()


def monitor():
    with open("system.log", "a", buffering=1) as log:
        while True:
            log.write(Path("/proc/meminfo").read_text()[:80])
            time.sleep(1)


if sys.argv[1:] == ["serve"]:
    serve(answer)
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    multiprocessing.Process(target=monitor, daemon=True).start()
    socket.create_connection(("127.0.0.1", PORT)).recv(16)  # <- here
dist.barrier()
