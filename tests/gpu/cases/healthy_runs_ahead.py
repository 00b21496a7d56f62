"""The host queues all its training at once, and then waits for it.

Expect: finished
"""

from common import LULL, data, finish, join, training, work

join()
model, optimizer = training()
for step in range(LULL):
    work(1)
    loss = model(data()).sum()
    loss.backward()
    optimizer.step()
finish()
