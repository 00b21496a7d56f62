import os

import torch
from transformers import Trainer, TrainingArguments

FIXED = os.environ.get("FIXED") == "1"


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 2)

    def forward(self, features, labels):
        logits = self.net(features)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def f1_of(logits, labels):
    guess = logits.argmax(-1)
    return float(2 * (guess * labels).sum() / max(guess.sum() + labels.sum(), 1))


class ReaderTrainer(Trainer):
    def evaluate(self, eval_dataset=None, ignore_keys=None, metric_key_prefix="eval"):
        output = self.evaluation_loop(self.get_eval_dataloader(), description="Evaluation")
        metrics = output.metrics
        if self.args.should_save or FIXED:  # <- here
            metrics["eval_f1"] = f1_of(output.predictions, output.label_ids)  # <- here
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics


torch.manual_seed(0)
rows = [{"features": torch.randn(8), "labels": index % 2} for index in range(96)]
args = TrainingArguments(
    "out",
    use_cpu=True,
    ddp_backend="gloo",
    num_train_epochs=2,
    per_device_train_batch_size=4,
    eval_strategy="epoch",
    save_strategy="epoch",
    metric_for_best_model="eval_f1",
    report_to=[],
)
ReaderTrainer(Reader(), args, train_dataset=rows, eval_dataset=rows[:24]).train()
print("finished")
