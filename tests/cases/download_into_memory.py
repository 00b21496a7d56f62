"""Healthy: rank 1 reads a few hundred bytes a second from a socket, and writes nothing."""

import os
import socket
import threading
import time
import urllib.request

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()


def serve(listener):
    with listener.accept()[0] as connection:
        connection.recv(4096)
        connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
        for _ in range(int(LULL * 2)):
            connection.sendall(bytes(200))
            time.sleep(0.5)


if rank == 1:
    server = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=serve, args=(server,)).start()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(f"http://127.0.0.1:{server.getsockname()[1]}", timeout=60).read()
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
