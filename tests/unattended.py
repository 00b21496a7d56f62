"""examples/unattended.sbatch on a real Slurm, through a seeded series of faults.

python tests/unattended.py [SEED]     prints the seconds from each fault to the next step
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from support.harness import ROOT, Job, wait_for
from support.lab import Batch, Lab

STEPS = 60
TRAIN = f"""
import hashlib, os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model, first = torch.nn.Linear(4, 1), 0
if "--resume" in sys.argv:
    first, state = torch.load("last.pt")
    model.load_state_dict(state)
ddp = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(first, {STEPS}):
    while os.path.exists(f"pause-{{step}}"):  # The cluster's own fault is about to strike.
        os.write(1, b"paused at %d\\n" % step)
        dist.barrier()
        time.sleep(0.5)
    for kind in ("hang", "crash"):
        if os.path.exists(order := f"{{kind}}-{{step}}-{{rank}}"):
            os.rename(order, f"done-{{step}}")
            os.utime(f"done-{{step}}")
            dist.barrier() if kind == "hang" else 1 / 0
    data = torch.randn(8, 4, generator=torch.Generator().manual_seed(step * 3 + rank))
    optimizer.zero_grad()
    (ddp(data) - data.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    if rank == 0:
        print(step, time.time(), file=open("steps.log", "a"), flush=True)
        torch.save((step + 1, model.state_dict()), "draft.pt")
        os.replace("draft.pt", "last.pt")
    dist.barrier()
if rank == 0:
    print("weights", hashlib.sha256(str(model.weight.tolist()).encode()).hexdigest())
"""
CAUSES = {"hang": "collective-mismatch", "crash": "rank-crashed", "node down": "node-lost"}


def weights(output):
    return {line for line in output.splitlines() if line.startswith("weights")}


def strike(job, kind, step):
    """Gives the time of a fault that comes from the cluster."""
    lab = job.lab
    wait_for(lambda: f"paused at {step}\n" in job.out, lambda: job, 300)
    running = lab.run("squeue", "-h", "-tR", "-o%i")
    assert running.isdecimal(), f"several run at once: {running}"
    if kind == "node down":
        lab.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
        struck_at = time.time()
        job.prints("[node-lost]")
        lab.run(
            "sh", "-c", "scontrol update NodeName=n2 State=RESUME 2>&1; true"
        )  # It may be back.
    else:
        restarts = int(job.field("Restarts"))
        lab.run("scontrol", "update", f"job={running}", "EndTime=now+75")
        job.prints("The job will be requeued", restarts + 1)
        struck_at = time.time()
        wait_for(lambda: job.field("JobState") == "PENDING", lambda: job, every=0.2)
        (job.cwd / f"pause-{step}").unlink()
        # Slurm would let it wait two minutes.
        lab.run("scontrol", "update", f"job={running}", "StartTime=now+3", "TimeLimit=99")
        return struck_at
    (job.cwd / f"pause-{step}").unlink()
    return struck_at


def run(lab, folder, seed):
    """Checks the outcome, and gives each fault with its seconds."""
    chance, kinds = random.Random(seed), ["hang", "hang", "crash", "crash", "node down"]
    chance.shuffle(kinds)
    # With no accounting database, Slurm 22.05 never again changes a job that has lost a node.
    for _ in range(2):
        kinds.insert(chance.randint(0, kinds.index("node down")), "time limit")
    faults = dict(zip(sorted(chance.sample(range(2, STEPS, 3), len(kinds))), kinds))
    (unbroken := folder / "unbroken").mkdir()
    for each in (folder, unbroken):
        (each / "train.py").write_text(TRAIN)
    with Job(["--devices", 3, "train.py"], unbroken) as plain:
        wanted = weights(plain.ends_with(0).out)
    for step, kind in faults.items():
        is_the_scripts = kind in ("hang", "crash")
        (
            folder / (f"{kind}-{step}-{chance.randrange(3)}" if is_the_scripts else f"pause-{step}")
        ).touch()
    tell = "sh -c 'echo $SAFELAUNCH_EVENT $SAFELAUNCH_REPORT >> told.log'"
    file, env = ROOT / "examples/unattended.sbatch", {"SAFELAUNCH_NOTIFY": tell}
    env["SAFELAUNCH_RESUME_ARGS"] = "--resume"
    job = Batch(lab, folder, "--gpus-per-node=1", file, env=env)
    times = {s: strike(job, k, s) for s, k in faults.items() if k in ("node down", "time limit")}
    job.ends_with(0)
    assert len(wanted) == 1 and weights(job.out) == wanted, job
    told = [line.split() for line in (folder / "told.log").read_text().splitlines()]
    assert [event for event, *_ in told] == ["restarted"] * len(kinds)
    paths = [Path(line[1]) for line, kind in zip(told, kinds) if kind != "time limit"]
    reports = [json.loads(path.with_suffix(".json").read_text()) for path in paths]
    assert [(report["cause"], report["hosts"]) for report in reports] == [
        (CAUSES[kind], ["n2"] if kind == "node down" else []) for kind in kinds if kind in CAUSES
    ]
    names = ("python", "supervisor", "safelaunch", "srun")
    wait_for(
        lambda: not [pid for host in lab.nodes for name in names for pid in lab.pids(host, name)]
    )
    stepped = dict(line.split() for line in (folder / "steps.log").read_text().splitlines())
    times.update({s: (folder / f"done-{s}").stat().st_mtime for s in faults if s not in times})
    return [(kind, float(stepped[str(step)]) - times[step]) for step, kind in faults.items()]


if __name__ == "__main__":
    with Lab(4) as cluster, tempfile.TemporaryDirectory() as place:
        for fault, seconds in run(cluster, Path(place), int("".join(sys.argv[1:]) or 1)):
            print(f"{fault:12}{seconds:5.0f} s")
