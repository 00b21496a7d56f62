"""Every rank retries a shard that will never come, by calling itself again."""

import time

import torch.distributed as dist


def load():
    try:
        return open("/no/such/shard.bin", "rb")
    except OSError:
        time.sleep(2)  # <- here
    return load()  # <- here


dist.init_process_group("gloo")
load()
dist.barrier()
