"""Rank 1 waits on a silent socket, and rank 0 burns a core polling its handle."""

import socket

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
if rank == 1:
    server = socket.create_server(("127.0.0.1", 0))
    socket.create_connection(server.getsockname()).recv(1)  # <- here
work = dist.all_reduce(torch.ones(4), async_op=True)
while not work.is_completed():
    pass
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
