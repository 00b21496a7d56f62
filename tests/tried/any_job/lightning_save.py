"""Only rank 0 saves under Lightning DDP: `status` should say that the ranks are in unlike calls."""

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
            self.trainer.save_checkpoint("last.ckpt")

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
