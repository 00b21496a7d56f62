"""Healthy: the main thread waits for an event loop that streams tokens in a thread."""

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
    line.recv(16)
    for _ in range(int(LULL)):
        time.sleep(1)
        line.sendall(b"token ")
    line.close()


async def generate():
    reader, writer = await asyncio.open_connection("127.0.0.1", PORT)
    writer.write(b"go")
    return await reader.read()


if sys.argv[1:] == ["serve"]:
    serve(answer)
dist.init_process_group("gloo")
loop = asyncio.new_event_loop()
threading.Thread(target=loop.run_forever, daemon=True).start()
if dist.get_rank() == 0:
    asyncio.run_coroutine_threadsafe(generate(), loop).result()
dist.barrier()
print("finished")
dist.destroy_process_group()
