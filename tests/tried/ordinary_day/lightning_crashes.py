"""Run: safelaunch [--devices 2] lightning_crashes.py {0,1,all,pdb,none} [ddp_spawn]."""

import sys

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        if index == 3 and sys.argv[1] in (str(self.global_rank), "all"):
            batch = batch[:, :3]
        if index == 3 and sys.argv[1] == "pdb":
            breakpoint()
        return self.layer(batch).sum()

    def on_train_end(self):
        print(f"rank {self.global_rank} is done")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=sys.argv[2] if sys.argv[2:] else "ddp",
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    ).fit(Model(), torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=4))
