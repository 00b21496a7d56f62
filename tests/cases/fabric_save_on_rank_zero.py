"""Fabric's save() ends in a barrier, but only rank 0 calls it."""

import os

import torch
from lightning.fabric import Fabric

fabric = Fabric(accelerator="cpu", devices=int(os.environ["WORLD_SIZE"]), strategy="ddp")
fabric.launch()
model = torch.nn.Linear(8, 1)
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))

for step in range(1, 21):
    optimizer.zero_grad()
    fabric.backward(model(torch.randn(4, 8)).square().mean())
    optimizer.step()
    if step % 5 == 0 and fabric.is_global_zero:
        fabric.save("last.ckpt", {"model": model, "step": step})  # <- here
