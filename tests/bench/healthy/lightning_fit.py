"""Lightning, with callbacks that log on rank 0 and reduce their own statistics."""

import os

import helpers
import lightning as L
import torch
from helpers import Meter
from lightning.pytorch.utilities import rank_zero_only


class Module(L.LightningModule):
    def __init__(self, smoothing=0.0):
        super().__init__()
        self.net, self.smoothing = helpers.Classifier(), smoothing
        self.guesses = []

    def training_step(self, batch, index):
        logits = self.net(batch["points"])
        if self.smoothing:
            logits = logits * (1 - self.smoothing)
        loss = torch.nn.functional.cross_entropy(logits, batch["labels"])
        self.log("loss", loss, sync_dist=True)
        if self.trainer.is_global_zero and index % 4 == 0:
            print(f"step {self.global_step}: loss {loss.item():.3f}")
        return loss

    def validation_step(self, batch, index):
        guesses = self.net(batch["points"]).argmax(1)
        self.guesses.append(guesses)
        self.log("accuracy", (guesses == batch["labels"]).float().mean(), sync_dist=True)

    def on_validation_epoch_end(self):
        counts = []
        for label in range(helpers.CLASSES):
            mine = (torch.cat(self.guesses) == label).sum()
            counts.append(self.all_gather(mine).sum().item())
        self.guesses.clear()
        self.write_counts(counts)

    @rank_zero_only
    def write_counts(self, counts):
        helpers.append_record("output/counts.jsonl", counts)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class GradientNorms(L.Callback):
    def __init__(self):
        self.norms = Meter()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.norms.update(module.net.head.weight.grad.norm())

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index % 3 == 2:
            self.norms.synchronize()
            helpers.log(f"gradient norm {self.norms.mean:.3f}")
            self.norms = Meter()

    def on_train_epoch_end(self, trainer, module):
        for name, parameter in module.net.head.named_parameters():
            size = helpers.reduce_mean(parameter.norm())
            helpers.log(f"{name}: {size:.3f}")


class Snapshots(L.Callback):
    def on_fit_start(self, trainer, module):
        helpers.prepare_folder("output")

    def on_train_epoch_end(self, trainer, module):
        path = f"output/epoch{trainer.current_epoch}.ckpt"
        trainer.save_checkpoint(path)
        if trainer.is_global_zero and trainer.current_epoch > 0:
            os.remove(f"output/epoch{trainer.current_epoch - 1}.ckpt")
        helpers.synchronize()


def main():
    L.seed_everything(0)
    trainer = L.Trainer(
        accelerator="cpu",
        strategy="ddp",
        max_epochs=3,
        callbacks=[GradientNorms(), Snapshots()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    sizes = (240, 1), (72, 2)
    loaders = [torch.utils.data.DataLoader(helpers.Samples(*each), 8) for each in sizes]
    trainer.fit(Module(), *loaders)
    helpers.log("done")


if __name__ == "__main__":
    main()
