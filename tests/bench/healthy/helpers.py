"""What the healthy programs share: data, a model, meters, logging and distributed helpers."""

import json
import os
import time

import torch
import torch.distributed as dist
from torch import nn

FEATURES, CLASSES = 16, 4


def get_rank():
    if not dist.is_initialized():
        return 0
    return dist.get_rank()


def is_main_process():
    return get_rank() == 0


def log(message):
    if not is_main_process():
        return
    print(f"[{time.strftime('%H:%M:%S')}] {message}")


def append_record(path, record):
    if is_main_process():
        with open(path, "a") as file:
            file.write(json.dumps(record) + "\n")


def synchronize():
    if dist.is_initialized():
        dist.barrier()


def reduce_mean(value):
    total = torch.as_tensor(value, dtype=torch.float32).detach().clone()
    if dist.get_world_size() > 1:
        dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def broadcast_settings(settings):
    box = [settings]
    dist.broadcast_object_list(box, src=0)
    return box[0]


class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def update(self, value, count=1):
        self.total += float(value) * count
        self.count += count

    def synchronize(self):
        both = torch.tensor([self.total, self.count])
        dist.all_reduce(both)
        self.total, self.count = both.tolist()

    @property
    def mean(self):
        if self.count == 0:
            return 0.0
        return self.total / self.count


class Samples(torch.utils.data.Dataset):
    """Random points. A few are outliers, which only some ranks meet."""

    def __init__(self, size, seed):
        generator = torch.Generator().manual_seed(seed)
        self.points = torch.randn(size, FEATURES, generator=generator)
        self.labels = self.points[:, :CLASSES].argmax(1)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        if point.abs().max() > 3.4:
            point = point.clamp(-3, 3)
        return {"points": point, "labels": self.labels[index]}


def prepare_folder(path):
    if is_main_process():
        os.makedirs(path, exist_ok=True)
        with open(f"{path}/README", "w") as file:
            file.write("checkpoints\n")
    synchronize()


def make_loader(size, seed, batch_size=8):
    samples = Samples(size, seed)
    sampler = torch.utils.data.DistributedSampler(samples, seed=seed)
    return torch.utils.data.DataLoader(samples, batch_size, sampler=sampler)


class Block(nn.Module):
    def __init__(self, width, with_batch_norm):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.norm = nn.BatchNorm1d(width) if with_batch_norm else nn.LayerNorm(width)

    def forward(self, x):
        return x + torch.relu(self.norm(self.linear(x)))


class Classifier(nn.Module):
    def __init__(self, width=32, depth=2, with_batch_norm=False):
        super().__init__()
        self.stem = nn.Linear(FEATURES, width)
        self.blocks = nn.Sequential(*(Block(width, with_batch_norm) for _ in range(depth)))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, points):
        return self.head(self.blocks(self.stem(points)))
