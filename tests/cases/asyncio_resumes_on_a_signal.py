"""Healthy: rank 0's event loop is paused until a scheduler outside the job sends SIGUSR1."""

import asyncio
import os
import signal
import sys
import time
from pathlib import Path

import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))


async def pause():
    resumed = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, resumed.set)
    Path("paused.pid").write_text(str(os.getpid()))
    await resumed.wait()


if sys.argv[1:] == ["serve"]:
    while not os.path.exists("paused.pid"):
        time.sleep(0.2)
    time.sleep(LULL)
    os.kill(int(Path("paused.pid").read_text()), signal.SIGUSR1)
    sys.exit()
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    asyncio.run(pause())
dist.barrier()
print("finished")
dist.destroy_process_group()
