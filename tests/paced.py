"""Seeded jobs in which one rank, or its loader, doubles the step time; and even ones.

python tests/paced.py [JOBS]     runs that many of each (20), and counts who is named within 30 s
"""

import json
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.harness import Job

SCRIPT = """\
import os, random, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, step = dist.get_rank(), float(os.environ["STEP"])
is_slow, kind = str(rank) == os.environ["SLOW"], os.environ["KIND"]
class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            if is_slow and kind == "worker":
                time.sleep(2 * step)
            if is_slow and kind == "loader":
                time.sleep(step)
            yield torch.randn(8)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
for at, batch in enumerate(torch.utils.data.DataLoader(Rows(), num_workers=int(kind == "worker"))):
    time.sleep(step * random.uniform(0.9, 1.1))
    if is_slow and kind == "rank":
        time.sleep(step)
    model(batch).sum().backward()
    at or os.write(1, b"up\\n")
"""
LINES = {"worker": 9, "loader": 11, "rank": 17}


def start(folder, seed, is_even, **options):
    """Gives the job, and whom its pace should name."""
    chance = random.Random(seed)
    ranks, kind = chance.choice([2, 3, 4]), list(LINES)[seed % 3]
    slow, step = -1 if is_even else chance.randrange(ranks), chance.choice([0.05, 0.1, 0.25, 0.5])
    (folder / "train.py").write_text(SCRIPT)
    env = {"STEP": step, "SLOW": slow, "KIND": kind}
    job = Job(["--devices", ranks, "--run-dir", "run", "train.py"], folder, env, **options)
    wanted = "rank" if kind == "rank" else "loader", [slow], LINES[kind]
    return job, (None, [], None) if is_even else wanted


def status(job):
    with Job(["status", "--json", job.pid], job.cwd) as asked:
        return json.loads(asked.ends_with(0).out)


def named(pace):
    return pace["held_by"], pace["ranks"], pace["where"] and pace["where"]["line"]


def _trial(seed, is_even):
    with tempfile.TemporaryDirectory() as folder:
        job, wanted = start(Path(folder), seed, is_even)
        with job:
            job.prints("up")
            time.sleep(28)  # from its first step
            found = named(status(job)["pace"])
    print(f"seed {seed:2}: {found}{'' if found == wanted else f', not {wanted}'}", flush=True)
    return found[:2] == wanted[:2], found == wanted


if __name__ == "__main__":
    seeds = range(int("".join(sys.argv[1:]) or 20))
    with ThreadPoolExecutor(4) as pool:
        for name, is_even in (("slow", False), ("even", True)):
            ranks, lines = map(sum, zip(*pool.map(_trial, seeds, [is_even] * len(seeds))))
            print(f"{name} jobs: {ranks} of {len(seeds)} right, {lines} with the line")
