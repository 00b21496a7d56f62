"""Rank 0's loader worker is stuck in native code that keeps the GIL."""

import ctypes

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        if (rank, index) == (0, 9):
            ctypes.PyDLL(None).sleep(10_000)  # <- here
        return torch.ones(4)


for batch in torch.utils.data.DataLoader(Samples(), batch_size=2, num_workers=2):
    dist.all_reduce(batch)
dist.barrier()
if rank == 0:
    print("finished")
dist.destroy_process_group()
