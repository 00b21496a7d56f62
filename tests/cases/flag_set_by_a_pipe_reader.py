"""Healthy: rank 0 polls a flag, while its thread reads a helper's results at one a second."""

import os
import subprocess
import threading
import time

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))


def collect():
    command = f"for i in $(seq {int(LULL)}); do sleep 1; echo 1.0; done"
    for line in subprocess.Popen(command, shell=True, stdout=subprocess.PIPE).stdout:
        rewards.append(float(line))


dist.init_process_group("gloo")
rewards = []
if dist.get_rank() == 0:
    threading.Thread(target=collect).start()
    while len(rewards) < int(LULL):
        time.sleep(0.5)
dist.barrier()
print("finished")
dist.destroy_process_group()
