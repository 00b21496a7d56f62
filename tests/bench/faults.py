"""Score safelaunch's reports on faults whose rank and line are known.

    python tests/bench/faults.py [COUNT] [FIRST_SEED]

Each seed picks one of the programs in healthy/, 2 or 3 ranks, a kind of fault, a rank and a line.
If the job still succeeds, the seed draws again. The ranks run under this Python, so use 3.12 or
later to include the record of lines. Set SHOW=1 to see the screens that miss.

A report is right if it blames exactly that rank, and its last screen shows an injected line.
It has a false statement if it blames only other ranks, or if its `likely:` does not fit the fault.
"""

import json
import os
import random
import re
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import Job
from injection import KINDS, Profile, inject

HEALTHY = Path(__file__).parent / "healthy"
PROGRAMS = ("plain_ddp.py", "fsdp2.py", "lightning_fit.py", "hf_trainer.py")
PROFILER = """
import collections, json, os, pickle, runpy, sys
import torch, torch.distributed as dist
here, visits = os.getcwd(), collections.Counter()
def trace(frame, event, _):
    if event == "line" and dist.is_initialized():
        visits[os.path.basename(frame.f_code.co_filename), frame.f_lineno] += 1
    return trace if frame.f_code.co_filename.startswith(here) else None
dist.destroy_process_group = lambda *_: None
program = sys.argv.pop()
sys.settrace(trace)
runpy.run_path(f"{here}/{program}", run_name="__main__")
sys.settrace(None)
entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]
frames = {(os.path.basename(f["filename"]), f["line"]) for e in entries for f in e["frames"]}
if dist.get_rank() == 1:
    json.dump([list(visits.items()), list(frames)], open("profile.json", "w"))
dist.barrier()
"""
# What `likely:` may say of each kind of fault, where {rank} is the rank that has it.
SKIPPED = r"rank {rank} (skipped one|ran as many steps)"
TRUE_GUESSES = {
    "skipped batch": rf"rank {{rank}} skipped a loop iteration|{SKIPPED}",
    "early return": rf"rank {{rank}} left that function|{SKIPPED}",
    "swallowed exception": rf"rank {{rank}} caught|{SKIPPED}",
    "shorter loop": r"rank {rank} has fewer|more batches than rank {rank}\.|" + SKIPPED,
    "call behind a rank test": r"only (by )?rank {rank}\b|rank {rank} took a branch",
}


def run(program, ranks, files):
    """Run a program with those files changed. Return the job, which has ended, and its folder."""
    folder = Path(tempfile.mkdtemp())
    shutil.copytree(HEALTHY, folder, dirs_exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    words = ["--devices", ranks, "--stall-timeout", 10, "--progress-timeout", 60, "--run-dir=run"]
    with Job([*words, *program], folder) as job:
        job.wait(300)
    return job, folder


def profile_of(program, ranks):
    job, folder = run(["profiler.py", program], ranks, {"profiler.py": PROFILER})
    job.ends_with(0)
    visits, frames = json.loads((folder / "profile.json").read_text())
    shutil.rmtree(folder)
    return Profile({tuple(place): count for place, count in visits}, set(map(tuple, frames)))


def score(fault, report, screen, ranks):
    """Return which of the three measures the report meets."""
    culprits = report["culprits"]
    blames_others = 0 < len(culprits) < ranks and fault.rank not in culprits
    guesses = [line for line in report["advice"] if line.startswith("likely:")]
    true_guess = TRUE_GUESSES[fault.kind].replace("{rank}", str(fault.rank))
    return {
        "rank": culprits == [fault.rank],
        "line": any(re.search(rf"{fault.file}:{number}\b", screen) for number in fault.lines),
        "nothing false": not blames_others and all(re.search(true_guess, g) for g in guesses),
    }


def try_seed(seed, profiles):
    draw = random.Random(seed)
    program, kind = PROGRAMS[seed % len(PROGRAMS)], KINDS[seed % len(KINDS)]
    ranks = draw.choice([2, 3])
    texts = {name: (HEALTHY / name).read_text() for name in (program, "helpers.py")}
    while True:
        fault = inject(kind, texts, profiles[program, ranks], draw.randrange(ranks), draw)
        job, folder = run([program], ranks, {fault.file: fault.text, "checks.py": fault.triggers})
        report, errors = job.report, job.err
        shutil.rmtree(folder)
        if report["exit_code"]:
            break
    screen = errors[errors.rindex("safelaunch: ") :]
    marks = score(fault, report, screen, ranks)
    marks["30 lines"] = screen.count("\n") <= 30
    misses = ", ".join(name for name, is_met in marks.items() if not is_met)
    place = f"{fault.file}:{fault.lines[0]}, rank {fault.rank} of {ranks}"
    text = f"{seed:4} {program:17}{kind:25}{place:38}{f'missed: {misses}' if misses else 'ok'}"
    print(f"{text}\n{screen}" if misses and os.environ.get("SHOW") else text, flush=True)
    return kind, {**marks, "right": marks["rank"] and marks["line"]}


def main(count=100, first_seed=0):
    with ThreadPoolExecutor(2) as pool:
        keys = [(program, ranks) for program in PROGRAMS for ranks in (2, 3)]
        profiles = dict(zip(keys, pool.map(lambda key: profile_of(*key), keys)))
        seeds = range(first_seed, first_seed + count)
        results = list(pool.map(lambda seed: try_seed(seed, profiles), seeds))
    for kind in (*KINDS, "all"):
        chosen = [marks for its_kind, marks in results if kind in (its_kind, "all")]
        met = Counter(name for marks in chosen for name in marks if marks[name])
        figures = ", ".join(f"{name} {met[name]}" for name in results[0][1])
        print(f"{kind:25}of {len(chosen):3}: {figures}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
