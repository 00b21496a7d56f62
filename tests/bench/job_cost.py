"""What a working job pays for safelaunch, beside torchrun.

    python tests/bench/job_cost.py [ROUNDS]

The launchers take turns, and each round gives one ratio for each measure, because the machine's
speed drifts. The table has the median of each launcher, and the median of the rounds' ratios.
The last lines time the probe's own code inside one process, where noise matters much less.
"""

import compileall
import json
import statistics
import sys

from common import ROOT, Job, folder_with

MEASURES = """
import json, os, resource, subprocess, sys, time
import torch, torch.distributed as dist

def quickest(call, calls, repeats):
    "The lowest mean over several batches. Noise only ever adds time."
    means = []
    for _ in range(repeats):
        began = time.perf_counter()
        for _ in range(calls):
            call()
        means.append((time.perf_counter() - began) / calls)
    return min(means)

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 400
    def __getitem__(self, index):
        rows = [bytes(2000) for _ in range(300)]  # Decoding allocates a lot.
        return torch.full((3, 64, 64), float(len(rows)))

def worker_cpu():
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    for _ in torch.utils.data.DataLoader(Samples(), batch_size=16, num_workers=1):
        pass
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

def step():
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()

torch.set_num_threads(1)
dist.init_process_group("gloo")
layers = [torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 8)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(128, 256)
small = torch.ones(4)
found = {
    "a DDP step": quickest(step, 100, 30),
    "a small all-reduce": quickest(lambda: dist.all_reduce(small), 500, 30),
    "a loader worker's CPU time": min(worker_cpu() for _ in range(8)),
    "a child Python's start": quickest(lambda: subprocess.run([sys.executable, "-c", ""]), 1, 100),
    "printing a line": quickest(lambda: print("step", 1, "loss", 0.5), 5000, 10),
}
json.dump(found, open("found.json", "w"))
"""
ADDED_CODE = """
import os, subprocess, sys, time, torch, torch.distributed as dist

def added(with_probe, without, calls=200):
    "The median difference between neighbouring batches."
    differences = []
    for _ in range(300):
        times = []
        for call in (with_probe, without):
            began = time.perf_counter()
            for _ in range(calls):
                call()
            times.append((time.perf_counter() - began) / calls)
        differences.append(times[0] - times[1])
    return sorted(differences)[len(differences) // 2]

# This backend does nothing, so that only the code around it is timed.
from torch.testing._internal.distributed.fake_pg import FakeStore
dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
group, tensors = dist.group.WORLD, [torch.ones(4)]
issue, wait = dist.ProcessGroup.allreduce, dist.Work.wait
plain_issue, plain_wait = issue.__wrapped__, wait.__wrapped__
seconds = added(
    lambda: wait(issue(group, tensors)), lambda: plain_wait(plain_issue(group, tensors))
)
print(f"added to one collective: {seconds * 1e6:.1f} µs")

plain = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
start = lambda env: subprocess.run([sys.executable, "-c", ""], env=env)
seconds = added(lambda: start(dict(os.environ)), lambda: start(plain), calls=1)
print(f"added to a child Python's start: {seconds * 1e6:.0f} µs")
"""
LAUNCHERS = {
    "safelaunch": ["safelaunch", "--devices=1"],
    "torchrun": ["torchrun", "--standalone", "--nproc_per_node=1"],
}


def measure(launcher):
    """Run one rank, which leaves the other core to the launcher and to the loader's worker."""
    with folder_with(MEASURES) as folder, Job(["train.py"], folder, program=launcher) as job:
        job.ends_with(0, seconds=600)
        return json.loads((folder / "found.json").read_text())


def main(rounds):
    compileall.compile_dir(ROOT / "safelaunch", quiet=1)  # as pip does when it installs
    runs = {name: [] for name in LAUNCHERS}
    for number in range(rounds):
        for name in sorted(LAUNCHERS, reverse=number % 2 == 1):
            runs[name].append(measure(LAUNCHERS[name]))
    print(f"{'':28}{'safelaunch':>14}{'torchrun':>14}{'difference':>12}")
    for measured in runs["torchrun"][0]:
        ours, theirs = ([run[measured] for run in runs[name]] for name in LAUNCHERS)
        ratio = statistics.median(a / b for a, b in zip(ours, theirs))
        medians = "".join(f"{statistics.median(each) * 1e6:11.1f} µs" for each in (ours, theirs))
        print(f"{measured:28}{medians}{ratio - 1:+12.1%}")
    with folder_with(ADDED_CODE) as folder, Job(["train.py"], folder) as job:
        print(job.ends_with(0).out, end="")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 9)
