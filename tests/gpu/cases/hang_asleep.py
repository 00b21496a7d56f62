"""Rank 1 sleeps while rank 0 spins in loss.item().

Expect: rank-blocked
Blame: 1
"""

import time

from common import data, finish, join, training

rank = join()
model, optimizer = training()
for step in range(10):
    if rank == 1 and step == 5:
        time.sleep(3600)  # <- here
    loss = model(data()).sum()
    loss.backward()
    optimizer.step()
    loss.item()
finish()
