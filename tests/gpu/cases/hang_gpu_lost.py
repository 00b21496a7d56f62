"""GPU 1 falls off the bus.

Expect: gpu-fault
Blame: 1
With: GPU_LAB_HANG=1@20 GPU_LAB_LOST=1
Says: has fallen off the bus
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
