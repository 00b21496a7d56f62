"""Rank 0 waits for an event, while a logger thread and a heartbeat child tick on."""

import subprocess
import sys
import threading
import time

import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
HEARTBEAT = """
import pathlib, time
while True:
    pathlib.Path("heartbeat").write_text(str(time.time()))
    time.sleep(0.5)
"""


def log():
    with open(f"log{rank}", "w", buffering=1) as file:
        while True:
            print(time.time(), "still alive", file=file)
            time.sleep(0.1)


threading.Thread(target=log, daemon=True).start()
subprocess.Popen([sys.executable, "-c", HEARTBEAT])
if rank == 0:
    threading.Event().wait()  # <- here
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
