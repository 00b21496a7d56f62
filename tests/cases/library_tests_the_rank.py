"""An installed library makes a call on its first rank only. The script has one line for all."""

import os
import sys
from pathlib import Path

import torch.distributed as dist

LIBRARY = """
import torch, torch.distributed as dist

def total():
    dist.all_reduce(torch.ones(1))

def report():
    total()

def train():
    if dist.get_rank() == 0:
        report()
    dist.barrier()
"""
folder = Path("site-packages/toolkit").absolute()
dist.init_process_group("gloo")
if dist.get_rank() == 0:
    folder.mkdir(parents=True)
    (folder / "loop.py").write_text(LIBRARY)
    os.utime(folder / "loop.py", (0, 0))  # It was installed before the launch.
dist.barrier()
sys.path.append(str(folder.parent))

from toolkit.loop import train

train()
