"""A Hugging Face Trainer's callback stops the training on the main process alone."""

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, rows):
        return {"loss": super().forward(rows).pow(2).mean()}


class StopsEarly(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero and state.global_step == 3:
            control.should_training_stop = True


arguments = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", save_strategy="no")
rows = [{"rows": row} for row in torch.randn(400, 4)]
Trainer(Model(4, 1), arguments, train_dataset=rows, callbacks=[StopsEarly()]).train()  # <- here
print("finished")
