"""A backend that spins, as NCCL does, in a first collective that never ends."""

import torch
import torch.distributed as dist


class Spinning(dist.ProcessGroup):
    def allreduce(self, tensors, options):
        while True:
            pass

    def getBackendName(self):
        return "spinning"


def make(store, rank, size, timeout):
    return Spinning(rank, size)


dist.Backend.register_backend("spinning", make, devices=["cpu"])
dist.init_process_group("spinning")
dist.all_reduce(torch.ones(4))
