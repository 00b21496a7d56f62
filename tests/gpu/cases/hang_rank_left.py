"""Rank 1 exits with code 0 in the middle of training.

Expect: rank-left
Blame: 1
Proven: yes
"""

import sys

from common import data, finish, join, training

rank = join()
model, optimizer = training()
for step in range(10):
    if rank == 1 and step == 5:
        sys.exit(0)  # <- here
    loss = model(data()).sum()
    loss.backward()
    optimizer.step()
    loss.item()
finish()
