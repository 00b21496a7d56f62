"""The script overwrites MASTER_ADDR with a name that nothing resolves."""

import os

import torch.distributed as dist

os.environ["MASTER_ADDR"] = "no such host"
dist.init_process_group("gloo")  # <- here
