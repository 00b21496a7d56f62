"""A Hugging Face Trainer's callback shares a value on the main process alone."""

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, rows):
        return {"loss": super().forward(rows).pow(2).mean()}


class Shares(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero and state.global_step == 3:
            torch.distributed.broadcast(torch.ones(1), 0)  # <- here


arguments = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", save_strategy="no")
rows = [{"rows": row} for row in torch.randn(400, 4)]
Trainer(Model(4, 1), arguments, train_dataset=rows, callbacks=[Shares()]).train()
print("finished")
