"""Ranks that only use RPC, so no process group: rank 1 blocks, and rank 0 waits to shut down."""

import os
import threading

import torch
from torch.distributed import rpc


def run(rank):
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{os.getcwd()}/store")
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 1:
        rpc.rpc_sync("worker0", torch.add, args=(torch.ones(1), 1))
        threading.Event().wait()  # <- here
    rpc.shutdown()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")
