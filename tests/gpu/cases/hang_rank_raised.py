"""Rank 1 raises in the middle of training.

Expect: rank-crashed
Blame: 1
"""

from common import data, finish, join, training

rank = join()
model, optimizer = training()
for step in range(10):
    if rank == 1 and step == 5:
        raise ValueError("a bad batch")  # <- here
    loss = model(data()).sum()
    loss.backward()
    optimizer.step()
    loss.item()
finish()
