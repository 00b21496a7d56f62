"""A successful job leaves two uploads and a chatty sidecar; each writes a file when done."""

import os
import subprocess

import torch
import torch.distributed as dist

lull = int(os.environ.get("LULL", "40"))
dist.init_process_group("gloo")
rank = dist.get_rank()
if rank == 1:
    subprocess.Popen(
        ["sh", "-ec", f"for i in $(seq {lull}); do echo up; sleep 1; done; touch sidecar.done"]
    )
dist.all_reduce(torch.ones(4))
dist.destroy_process_group()
if rank == 0:
    subprocess.Popen(["sh", "-c", f"sleep {lull}; touch session.done"], start_new_session=True)
    os.system(f"(sleep {lull}; echo uploaded; touch background.done) &")
print("finished")
