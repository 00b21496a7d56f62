"""Many seeded jobs of real gloo ranks, several at a time, so on an overloaded machine.

python tests/soak.py chaos 300      each with a random fault at a random moment
python tests/soak.py healthy 200    each with random lulls, longer than --stall-timeout
"""

import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from support.harness import Job, wait_for

SCRIPT = Path(__file__).parent / "support/soak_rank.py"
STEPS = 6
MOMENTS = ["start", "imported", *(f"step {step}" for step in range(STEPS)), "end"]
LULLS = ["python", "native", "subprocess", "trickle", "download", "thread"]
# The exit codes and causes that are right. Peers of a rank that leaves either fail or hang.
FAULTS = {
    "kill": ({137}, {"rank-crashed"}),
    "stop": ({124}, {"rank-stopped"}),
    "exit": ({7}, {"rank-crashed"}),
    "leave": ({1, 124}, {"rank-left"}),
    "exception": ({1}, {"rank-crashed"}),
    "mismatch": ({124}, {"collective-mismatch"}),
    "signal": (set(), set()),
}


class Result(NamedTuple):
    kind: str
    fault: str = ""  # of safelaunch's: a process left, a hang, a wrong exit code
    misblamed: str = ""


def _run(folder, world, plan):
    words = ["--devices", world, "--stall-timeout", 3, "--grace", 3, "--run-dir", "run", SCRIPT]
    return Job([*words, json.dumps(plan)], Path(folder))


def _finish(job, codes):
    try:
        code = job.wait(300)
        wait_for(lambda: not job.survivors(), seconds=30)
    except AssertionError:
        return f"it hung, or left a process{job}"
    return "" if code in codes and "internal error" not in job.err else f"exit code {code}{job}"


def chaos(seed):
    chance = random.Random(seed)
    kind = list(FAULTS)[seed % len(FAULTS)]
    world = 3 if kind == "mismatch" else chance.choice([2, 2, 3])
    moments = {"mismatch": MOMENTS[2:-1], "leave": MOMENTS[:-1], "stop": MOMENTS[:-1]}.get(
        kind, MOMENTS
    )
    culprit, moment = chance.randrange(world), chance.choice(moments)
    (codes, causes), plan = (
        FAULTS[kind],
        [[culprit, moment, "wait" if kind == "signal" else kind, 0]],
    )
    with tempfile.TemporaryDirectory() as folder, _run(folder, world, plan) as job:
        if kind == "signal":
            number = chance.choice([signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
            if chance.random() < 0.3:  # or while safelaunch itself starts
                time.sleep(chance.random() * 0.4)
            else:
                job.prints("waiting")
            job.send(number)
            # Before it has a handler, it dies of the signal, which a shell shows as the same code.
            early = {1} if number == signal.SIGINT and "starting" not in job.err else set()
            return Result(kind, _finish(job, {128 + number, -number, *early}))
        if fault := _finish(job, codes):
            return Result(kind, f"{moment}: {fault}")
        right = job.report["cause"] in causes and job.report["culprits"] == [culprit]
        return Result(kind, misblamed="" if right else f"rank {culprit}, {moment}{job}")


def healthy(seed):
    chance = random.Random(seed)
    kind = LULLS[seed % len(LULLS)]
    plan = [[chance.randrange(2), chance.choice(MOMENTS), kind, chance.uniform(5, 9)]]
    plan.append(
        [chance.randrange(2), chance.choice(MOMENTS), chance.choice(LULLS), chance.random()]
    )
    with tempfile.TemporaryDirectory() as folder, _run(folder, 2, plan) as job:
        return Result(kind, _finish(job, {0}))


def main(name, count):
    with ThreadPoolExecutor(6) as pool:
        results = []
        for seed, result in enumerate(
            pool.map({"chaos": chaos, "healthy": healthy}[name], range(count))
        ):
            results.append(result)
            if result.fault or result.misblamed:
                print(f"seed {seed}, {result.kind}: {result.fault or result.misblamed}", flush=True)
    faults = sum(bool(result.fault) for result in results)
    print(f"{count} jobs {dict(Counter(result.kind for result in results))}")
    print(f"wrong exit code, hang or process left: {faults}")
    if name == "chaos":
        blamed = [result for result in results if result.kind != "signal"]
        print(f"blamed rightly: {sum(not any(result[1:]) for result in blamed)} of {len(blamed)}")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2])) if len(sys.argv) == 3 else __doc__)
