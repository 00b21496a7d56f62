"""Healthy: rank 0 joins an uploader whose server takes the checkpoint slowly."""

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
    while line.recv(65536):
        time.sleep(0.25)
    line.sendall(b"stored")


def upload():
    line = socket.create_connection(("127.0.0.1", PORT))
    for _ in range(int(LULL * 2)):
        line.sendall(bytes(32768))
        time.sleep(0.5)
    line.shutdown(socket.SHUT_WR)
    line.recv(16)


if sys.argv[1:] == ["serve"]:
    serve(answer)
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    uploader = threading.Thread(target=upload)
    uploader.start()
    uploader.join()
dist.barrier()
print("finished")
dist.destroy_process_group()
