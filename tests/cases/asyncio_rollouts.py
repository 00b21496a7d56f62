"""Healthy: an asyncio client gathers rollouts from a server, one answer every two seconds."""

import asyncio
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
        time.sleep(2)
        line.sendall(b"1.0\n")


async def rollouts():
    reader, writer = await asyncio.open_connection("127.0.0.1", PORT)
    for _ in range(int(LULL / 2)):
        writer.write(b"go")
        await reader.readline()


if sys.argv[1:] == ["serve"]:
    serve(answer)
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    asyncio.run(rollouts())
dist.barrier()
print("finished")
dist.destroy_process_group()
