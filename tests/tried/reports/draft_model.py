"""A rank whose texts are all too short catches the error and goes on without a backward pass."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FIXED = os.environ.get("FIXED") == "1"
SPAN = 4


class TooShort(Exception):
    pass


class Drafter(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 8), nn.Linear(8, 32)

    def forward(self, tokens):
        if tokens.shape[1] <= SPAN:
            raise TooShort  # <- here
        logits = self.head(self.embed(tokens[:, :-SPAN]))
        return nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, SPAN:])


def batches(rank):
    for index in range(8):
        yield torch.randint(32, (2, 3 if (rank, index) == (2, 4) else 12))


def usable_everywhere(tokens):
    usable = torch.tensor(int(tokens.shape[1] > SPAN))
    dist.all_reduce(usable, dist.ReduceOp.MIN)
    return bool(usable)


def main():
    dist.init_process_group("gloo")
    model = DistributedDataParallel(Drafter())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(2):
        for tokens in batches(dist.get_rank()):
            if FIXED and not usable_everywhere(tokens):
                continue
            try:
                loss = model(tokens)  # <- here
            except TooShort:  # <- here
                continue  # <- here
            loss.backward()  # <- here
            optimizer.step()
            optimizer.zero_grad()
        if dist.get_rank() == 0:
            torch.save(model.module.state_dict(), f"epoch{epoch}.pt")
        dist.barrier()
    print("finished")
    dist.destroy_process_group()


main()
