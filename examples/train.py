"""Train a small Lightning classifier to tell two spirals apart. It needs no download.

safelaunch examples/train.py --devices 3
"""

import argparse

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def spirals(size, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (size,), generator=generator)
    radius = torch.rand(size, generator=generator) * 1.8 + 0.2
    angle = radius * 3 + labels * torch.pi
    points = torch.stack([angle.cos(), angle.sin()], dim=1) * radius[:, None]
    return TensorDataset(points + 0.03 * torch.randn(size, 2, generator=generator), labels)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
        )

    def training_step(self, batch, index):
        points, labels = batch
        return nn.functional.cross_entropy(self.net(points), labels)

    def validation_step(self, batch, index):
        points, labels = batch
        accuracy = (self.net(points).argmax(dim=1) == labels).float().mean()
        self.log("accuracy", accuracy, prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def loaders():
    training = DataLoader(spirals(3072, seed=0), batch_size=64, shuffle=True)
    return training, DataLoader(spirals(768, seed=1), batch_size=64)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, help="per node")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--save", help="a file for the final weights")
    args = parser.parse_args()

    L.seed_everything(0)
    model = Classifier()
    trainer = L.Trainer(
        devices=args.devices or "auto",
        max_epochs=args.epochs,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, *loaders())
    if trainer.is_global_zero:
        accuracy = trainer.callback_metrics["accuracy"]
        print(f"trained on {trainer.world_size} ranks: accuracy {accuracy:.3f}")
        if args.save:
            torch.save(model.state_dict(), args.save)


if __name__ == "__main__":
    main()
