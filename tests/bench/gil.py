"""The share of wall time for which the probe holds the GIL, in ranks that train.

Timing the steps cannot show so small a cost. So each rank runs a stopwatch in the probe's thread,
and stops it only inside the calls that give the GIL up. Time in which the thread holds the GIL and
waits for a CPU counts, and so does the stopwatch itself: the figure is an upper bound.
"""

import sys

from common import Job, folder_with

TRAINS = """
import sys, time, torch, torch.distributed as dist
connection = sys.modules["_safelaunch_probe.connection"]
held, answers, since = 0.0, 0, None

def gives_the_gil_up(call):
    def timed(*arguments):
        global held, answers, since
        held += time.perf_counter() - (since or time.perf_counter())
        answers += call.__name__ == "sendall"
        result = call(*arguments)
        since = time.perf_counter()
        return result
    return timed

dist.init_process_group("gloo")
layers = [torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 8)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(256, 256)

def step(depth):
    if depth:  # Under Lightning, a step is about forty frames deep.
        return step(depth - 1)
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()

step(40)
connection.fstat = gives_the_gil_up(connection.fstat)
for name in ("recv", "sendall"):
    setattr(connection._Socket, name, gives_the_gil_up(getattr(connection._Socket, name)))
began, done = time.perf_counter(), torch.zeros(1)
while not done:
    for _ in range(50):
        step(40)
    dist.all_reduce(done := torch.tensor(float(time.perf_counter() - began > float(sys.argv[1]))))
print(held, answers, time.perf_counter() - began, flush=True)
"""

seconds = sys.argv[1] if sys.argv[1:] else 60
with folder_with(TRAINS) as folder, Job(["--devices", 2, "train.py", seconds], folder) as job:
    for line in job.ends_with(0, float(seconds) + 120).out.splitlines():
        held, answers, wall = map(float, line.split())
        assert answers > wall / 2, "the probe was hardly asked"
        print(f"{held / wall:.4%} of {wall:.0f} s: {held / answers * 1e6:.0f} µs for each answer")
