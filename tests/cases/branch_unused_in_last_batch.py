"""One rank's last batch has no targets for a head, so DDP there never reduces that step."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FIXED = os.environ.get("FIXED") == "1"
OPTIONS = {"find_unused_parameters": True} if FIXED else {}


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU())
        self.coarse, self.fine = nn.Linear(16, 4), nn.Linear(16, 4)

    def forward(self, images, sizes):
        features = self.trunk(images)
        loss = self.coarse(features).square().mean()
        small = sizes < 0.5
        if small.any():  # <- here
            loss = loss + self.fine(features[small]).square().mean()
        return loss


def batches(rank):
    for index in range(6):
        sizes = torch.linspace(0.1, 0.9, 4)
        yield torch.randn(4, 8), sizes + ((rank, index) == (1, 5))


def validate(model):
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)


def main():
    dist.init_process_group("gloo")
    model = DistributedDataParallel(Detector(), **OPTIONS)  # <- here
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(2):
        for images, sizes in batches(dist.get_rank()):
            optimizer.zero_grad()
            model(images, sizes).backward()
            optimizer.step()
        validate(model.module)
    print("finished")
    dist.destroy_process_group()


main()
