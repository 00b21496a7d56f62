"""Every rank's loader worker is stuck, while a logger's thread sends a heartbeat over TCP."""

import socket
import threading
import time

import torch.distributed as dist
from torch.utils.data import DataLoader


class Shards:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        threading.Event().wait()  # <- here


def heartbeat():
    service = socket.create_server(("127.0.0.1", 0))  # stands in for wandb's or MLflow's
    line = socket.create_connection(service.getsockname())
    while True:
        line.sendall(b"alive")
        time.sleep(1)


dist.init_process_group("gloo")
threading.Thread(target=heartbeat, daemon=True).start()
for _ in DataLoader(Shards(), num_workers=1):
    dist.barrier()
print("finished")
