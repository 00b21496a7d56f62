"""Healthy: the ranks wait for an asynchronous checkpoint that rank 0 writes slowly."""

import os
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

LULL = float(os.environ.get("LULL", "25"))


class SlowWriter(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        if dist.get_rank() == 0:
            with open("extra.bin", "wb", buffering=0) as file:
                for _ in range(int(LULL * 2)):
                    file.write(bytes(2048))
                    time.sleep(0.5)
        return super().write_data(plan, planner)


dist.init_process_group("gloo")
dcp.async_save({"weight": torch.ones(8)}, storage_writer=SlowWriter("checkpoint")).result()
dist.barrier()
print("finished")
dist.destroy_process_group()
