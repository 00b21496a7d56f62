"""Evaluation is timed by the count of a progress bar that only the main process has enabled."""

import os

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

FIXED = os.environ.get("FIXED") == "1"
EVERY = 5


def loader(rows):
    return DataLoader(TensorDataset(torch.randn(rows, 8), torch.randint(2, (rows,))), batch_size=4)


@torch.no_grad()
def evaluate(accelerator, model, held_out):
    hits = []
    for x, labels in held_out:
        hits.append(accelerator.gather_for_metrics(model(x).argmax(1) == labels))  # <- here
    accelerator.print("accuracy", torch.cat(hits).float().mean().item())


def main():
    accelerator = Accelerator(cpu=True)
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 2)
    model, optimizer, train, held_out = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), lr=0.01), loader(144), loader(24)
    )
    bar = tqdm(total=len(train), disable=not accelerator.is_main_process)  # <- here
    for step, (x, labels) in enumerate(train, 1):
        accelerator.backward(torch.nn.functional.cross_entropy(model(x), labels))
        optimizer.step()
        optimizer.zero_grad()
        bar.update()
        done = step if FIXED else bar.n  # <- here
        if done and done % EVERY == 0:  # <- here
            evaluate(accelerator, model, held_out)  # <- here
    accelerator.end_training()
    print("finished")


main()
