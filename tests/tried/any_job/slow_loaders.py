"""Every rank's DataLoader is slow: after 30 s, `status` should name the loaders together."""

import time

import torch
import torch.distributed as dist


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 240

    def __getitem__(self, index):
        time.sleep(0.25)
        return torch.randn(4)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for batch in torch.utils.data.DataLoader(Slow(), num_workers=1):
    model(batch).sum().backward()
