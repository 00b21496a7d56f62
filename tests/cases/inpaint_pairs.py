import os
import random

import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

FIXED = os.environ.get("FIXED") == "1"
MASKS = "data/masks" if FIXED else "data/mask"


class Pairs(Dataset):
    def __len__(self):
        return 48

    def read(self, index):
        image = np.load(f"data/images/{index}.npy")
        return image, np.load(f"{MASKS}/{index}.npy")  # <- here

    def __getitem__(self, index):
        while True:
            try:
                return self.read(index)
            except Exception:  # <- here
                index = random.randrange(len(self))


class Painter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(16, 16)

    def prepare_data(self):
        for folder in "images", "masks":
            os.makedirs(f"data/{folder}", exist_ok=True)
            for index in range(48):
                np.save(f"data/{folder}/{index}.npy", np.random.rand(16).astype("float32"))

    def training_step(self, batch, index):
        image, mask = batch
        return (self.net(image * mask) - image).pow(2).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


if __name__ == "__main__":
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Painter(), DataLoader(Pairs(), batch_size=4, shuffle=True, num_workers=0))
    print("finished")
