"""Under FSDP2, one step of rank 1 is very long.

Expect: finished
Needs: NVML
"""

from common import LULL, data, finish, join, sharded, work

rank = join()
model = sharded()
for step in range(3):
    if (rank, step) == (1, 1):
        work(LULL)
    loss = model(data()).sum()
    loss.backward()
    loss.item()
finish()
