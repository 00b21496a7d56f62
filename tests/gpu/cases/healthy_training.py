"""A plain training loop.

Expect: finished
"""

from common import LULL, data, finish, join, training, work

join()
model, optimizer = training()
for step in range(4 * LULL):
    work(0.25)
    loss = model(data()).sum()
    loss.backward()
    optimizer.step()
    loss.item()
finish()
