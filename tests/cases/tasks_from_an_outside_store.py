"""Healthy: rank 0 takes a task a second from a TCPStore that a coordinator fills."""

import os
import sys
import time

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))
PORT = int(os.environ.get("PORT", "29752"))

if sys.argv[1:] == ["serve"]:
    store = dist.TCPStore("127.0.0.1", PORT, is_master=True, wait_for_workers=False)
    store.wait(["ready"])
    for number in range(1000):
        time.sleep(1)
        store.set(f"task{number}", "prompt")
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    store = dist.TCPStore("127.0.0.1", PORT)
    store.set("ready", "yes")
    tasks = [store.get(f"task{number}") for number in range(int(LULL))]
dist.barrier()
print("finished")
dist.destroy_process_group()
