"""The first thread only serves requests, while another has joined the group and deadlocks."""

import os
import threading
import time

import torch
import torch.distributed as dist


def train():
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    for batch in torch.randn(3 + (dist.get_rank() == 1), 2, 4):
        model(batch).sum().backward()  # <- here
    dist.barrier()


trainer = threading.Thread(target=train)
trainer.start()
reader, writer = os.pipe()
while trainer.is_alive():
    os.write(writer, b"?")
    os.read(reader, 1)
    time.sleep(0.3)
