"""GPU 1 stops, and raises an Xid.

Expect: gpu-fault
Blame: 1
With: GPU_LAB_HANG=1@20 GPU_LAB_XID=119
Says: (rank 1) raised Xid 119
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
