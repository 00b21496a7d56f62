"""A Trainer totals a counter over the ranks inside a save that only the main process runs."""

import os

import torch
from transformers import Trainer, TrainingArguments

FIXED = os.environ.get("FIXED") == "1"


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def forward(self, x, labels):
        return {"loss": (self.layer(x).squeeze(-1) - labels).square().mean()}


class CountingTrainer(Trainer):
    work = 0

    def training_step(self, model, inputs, *rest):
        self.work += inputs["x"].numel()
        return super().training_step(model, inputs, *rest)

    def total_work(self):
        self.total = self.accelerator.gather(torch.tensor([self.work])).sum().item()  # <- here

    def write_notes(self):
        if not FIXED:
            self.total_work()  # <- here
        torch.save({"work": self.total}, "notes.pt")

    def save_model(self, *args, **kwargs):
        if FIXED:
            self.total_work()
        if self.is_world_process_zero():  # <- here
            self.write_notes()
        super().save_model(*args, **kwargs)


data = [{"x": torch.randn(8), "labels": torch.randn(())} for _ in range(96)]
settings = TrainingArguments(
    "out",
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=8,
    save_steps=3,
    per_device_train_batch_size=4,
    report_to=[],
    disable_tqdm=True,
)
CountingTrainer(Regressor(), settings, train_dataset=data).train()
print("finished")
