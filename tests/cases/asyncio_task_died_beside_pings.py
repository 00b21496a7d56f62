"""Rank 0 awaits a result whose producer has died, while another task pings a server."""

import asyncio
import os
import socket
import sys
import threading

import torch.distributed as dist

PORT = int(os.environ.get("PORT", "29752"))


def serve(answer):
    listener = socket.create_server(("127.0.0.1", PORT))
    while True:
        threading.Thread(target=answer, args=listener.accept()[:1]).start()


def answer(line):
    while line.recv(16):
        line.sendall(b"pong\n")


async def ping():
    reader, writer = await asyncio.open_connection("127.0.0.1", PORT)
    while True:
        writer.write(b"ping")
        await reader.readline()
        await asyncio.sleep(1)


async def rollouts():
    pings = asyncio.create_task(ping())
    await asyncio.Queue().get()  # <- here
    pings.cancel()


if sys.argv[1:] == ["serve"]:
    serve(answer)
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    asyncio.run(rollouts())  # <- here
dist.barrier()
