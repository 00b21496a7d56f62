"""Rank 0 alone logs with sync_dist.

Expect: collective-mismatch
Blame: 0
Says: sync_dist
Needs: a GPU for each rank
"""

import lightning as L
import torch


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 1)

    def training_step(self, batch, index):
        loss = self.layer(batch).sum()
        if self.global_rank == 0 and index == 5:
            self.log("loss", loss, sync_dist=True, prog_bar=True)  # <- here
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


trainer = L.Trainer(accelerator="gpu", devices=2, max_epochs=2, default_root_dir="lightning")
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(80, 16), batch_size=4))
print("finished")
