"""A script spawns its ranks on a port of its own choosing, which another process holds."""

import os
import signal
import socket
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

PORT = int(os.environ["PORT"])


def train(rank, address):
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=3)  # <- here
    dist.all_reduce(torch.ones(1))
    print("finished")
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        with socket.create_server(("127.0.0.1", PORT)):
            signal.pause()
    if os.environ.get("FIXED") == "1":
        with socket.create_server(("127.0.0.1", 0)) as free:
            PORT = free.getsockname()[1]
    mp.spawn(train, (f"tcp://127.0.0.1:{PORT}",), nprocs=3)
