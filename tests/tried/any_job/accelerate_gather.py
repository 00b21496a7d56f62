"""Only accelerate's main process gathers: `status` should show it at accelerator.gather."""

import os

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = accelerator.prepare(torch.nn.Linear(4, 1))
loss = model(torch.randn(2, 4)).sum()
accelerator.backward(loss)
print(f"ready {accelerator.process_index} {os.getpid()}\n", end="", flush=True)
if accelerator.is_main_process:
    print(accelerator.gather(loss.detach()))
accelerator.wait_for_everyone()
