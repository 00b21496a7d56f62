"""Healthy: the first pipeline stage waits on a store for its next shard; the second for it."""

import os
import threading

import torch
import torch.distributed as dist

LULL = float(os.environ.get("LULL", "25"))

dist.init_process_group("gloo")
dist.barrier()
batch = torch.zeros(4)
if dist.get_rank() == 0:
    kv = dist.TCPStore("127.0.0.1", 0, is_master=True)
    producer = dist.TCPStore("127.0.0.1", kv.port)  # stands in for another job
    threading.Timer(LULL, producer.set, ["shard/0", "ready"]).start()
    kv.wait(["shard/0"])
    dist.isend(batch, dst=1).wait()
else:
    dist.irecv(batch, src=0).wait()
    print("finished")
dist.barrier()
dist.destroy_process_group()
