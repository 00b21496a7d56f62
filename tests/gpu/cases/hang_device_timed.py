"""GPU 1 stops in the middle of training, and the recorder knows when calls start.

Expect: transport-stuck
With: GPU_LAB_HANG=1@20 TORCH_NCCL_ENABLE_TIMING=1
Needs: NVML
"""

from common import data, finish, join, training

join()
model, optimizer = training()
for step in range(50):
    loss = model(data()).sum()
    loss.backward()
    optimizer.step()
    loss.item()  # <- here
finish()
