"""A callback on a gloo group beside NCCL's waits for a child that prints a little.

Expect: finished
Options: defaults
"""

import subprocess
import sys
import time

import torch
import torch.distributed as dist
from common import LULL, data, finish, join

UPLOAD = "import sys, time\nfor _ in range(int(sys.argv[1])): print(flush=True); time.sleep(1)"


def upload(_):
    if rank == 0:
        subprocess.run([sys.executable, "-c", UPLOAD, str(int(LULL))], check=True)


rank = join()
x, on_cpu = data(), dist.new_group(backend="gloo")
dist.all_reduce(x)
time.sleep(0.5 * rank)  # A callback on a Future that is complete would run in this thread.
work = dist.all_reduce(torch.ones(1), group=on_cpu, async_op=True)
work.get_future().add_done_callback(upload)
work.wait()
dist.barrier(group=on_cpu)
finish()
