"""The step time of a small DDP loop, under safelaunch and under torchrun, in pairs."""

import sys

from common import LAUNCHERS, Job, folder_with, interval

LOOP = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 8))
)
optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(256, 256)
for steps in (50, 600):
    began = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
if dist.get_rank() == 0:
    print((time.perf_counter() - began) / steps)
dist.barrier()
dist.destroy_process_group()
"""


def step_time(name):
    with (
        folder_with(LOOP) as folder,
        Job([*LAUNCHERS[name].split(), "train.py"], folder, program=[]) as job,
    ):
        assert job.process.wait() == 0, job
        return float(job.out)


pairs = []
for number in range(int(sys.argv[1]) if sys.argv[1:] else 10):
    order = ["safelaunch", "torchrun"][:: -1 if number % 2 else 1]
    pairs.append({name: step_time(name) for name in order})
mean, spread = interval([(pair["safelaunch"] / pair["torchrun"] - 1) * 100 for pair in pairs])
step = interval([pair["torchrun"] for pair in pairs])[0] * 1000
print(f"a step takes {step:.2f} ms under torchrun; under safelaunch {mean:+.2f} % ± {spread:.2f}")
