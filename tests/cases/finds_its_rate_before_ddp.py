"""Healthy: each rank runs Lightning's lr_find on a one-device Trainer, and then trains by DDP."""

import os
import time

import lightning as L
import torch
from common import LULL, mlp
from lightning.pytorch.tuner import Tuner


class Model(L.LightningModule):
    def __init__(self, lr=0.001):
        super().__init__()
        self.net, self.lr = mlp(), lr

    def training_step(self, batch):
        time.sleep(LULL / 50 if self.trainer.world_size == 1 else 0)
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)


L.seed_everything(0)
data = torch.utils.data.DataLoader(torch.randn(256, 16), batch_size=4)
quiet = {"accelerator": "cpu", "max_epochs": 1, "logger": False, "enable_checkpointing": False}
probe = L.Trainer(devices=1, default_root_dir=f"probe{os.environ['RANK']}", **quiet)
found = Tuner(probe).lr_find(Model(), data, num_training=50, early_stop_threshold=None)
L.Trainer(devices=2, strategy="ddp", **quiet).fit(Model(found.suggestion()), data)
print("\nfinished")
