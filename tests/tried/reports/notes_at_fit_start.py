"""A hook that only rank zero runs reads trainer.log_dir, which broadcasts."""

import os
from pathlib import Path

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader

FIXED = os.environ.get("FIXED") == "1"


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 3), torch.nn.Linear(3, 8))

    def on_fit_start(self):
        self.describe(self.trainer.log_dir if FIXED else None)  # <- here

    @rank_zero_only
    def describe(self, folder):
        folder = Path(folder or self.trainer.log_dir)  # <- here
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "model.txt").write_text(str(self))

    def training_step(self, batch):
        return (self.net(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=3,
    strategy="ddp",
    max_epochs=2,
    logger=CSVLogger("logs"),
    enable_progress_bar=False,
)
trainer.fit(Autoencoder(), DataLoader(torch.randn(48, 8), batch_size=4))
print("finished")
