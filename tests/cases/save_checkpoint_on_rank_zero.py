"""Lightning starts its own ranks, and only rank 0 calls save_checkpoint."""

import lightning as L
import torch


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 1)

    def training_step(self, batch, index):
        return self.net(batch).square().mean()

    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.trainer.save_checkpoint("last.ckpt")  # <- here

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


trainer = L.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=2,
    max_epochs=2,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(16, 8), batch_size=4))
