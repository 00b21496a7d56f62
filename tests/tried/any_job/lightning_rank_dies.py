"""Rank 0 aborts on a lone sync_dist log: `status` on rank 1 should not call rank 0 idle."""

import os

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def on_train_epoch_end(self):
        print(f"ready {self.global_rank} {os.getpid()}\n", end="", flush=True)
        if self.trainer.is_global_zero:
            self.log("score", 1.0, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(
        Model(),
        torch.utils.data.DataLoader(
            torch.randn(16, 4), batch_size=2, num_workers=1, persistent_workers=True
        ),
    )
