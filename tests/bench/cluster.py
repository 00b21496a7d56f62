"""Time added over a bare srun on four nodes, and one leader with 1,024 real links. Needs root."""

import os
import resource
import statistics
import sys
import time

import psutil
from common import BIN, Job, folder_with
from support.lab import Lab

TIMES = """
import subprocess, time
for _ in range(7):
    for line in ("srun python empty.py", "srun safelaunch empty.py", "safelaunch empty.py"):
        began = time.perf_counter()
        subprocess.run(line.split(), check=True)
        print(line, time.perf_counter() - began, sep=":")
"""


def over_srun():
    with Lab(4) as lab, folder_with(TIMES) as folder:
        (folder / "empty.py").touch()
        with Job(["salloc", "-N4", "python", "train.py"], folder, program=lab.on("login")) as job:
            rows = [line.split(":") for line in job.ends_with(0).out.splitlines()]
    for line in dict(rows):
        print(f"{line:26} {statistics.median(float(t) for name, t in rows if name == line):.2f} s")


def many_links():
    """The leader is the real command. Where it would run srun, it runs simulated_nodes.py."""
    with folder_with("") as folder:
        nodes = os.path.join(os.path.dirname(os.path.abspath(__file__)), "simulated_nodes.py")
        (folder / "srun").write_text(f"#!/bin/sh\nexec {sys.executable} {nodes}")
        (folder / "srun").chmod(0o755)
        for name in ("sinfo", "squeue", "scontrol"):  # There is no controller for them to ask.
            (folder / name).symlink_to("/bin/true")
        env = {"SLURM_JOB_ID": 1, "SLURM_PROCID": 0, "SLURM_JOB_NODELIST": "n[1-1024]"}
        env["PATH"] = f"{folder}:{BIN}:{os.environ['PATH']}"
        with Job(["--devices", 16, "--run-dir", "run", "train.py"], folder, env) as job:
            leader = psutil.Process(job.prints("linked").supervisor)
            time.sleep(3)
            leader.cpu_percent()
            time.sleep(15)
            print(f"the leader of 16,384 ranks uses {leader.cpu_percent():.0f} % of a core")
            (folder / "fault").touch()
            began = time.time()
            _, status, usage = os.wait4(job.pid, 0)
            ended, reported = time.time(), (folder / "run" / "report.txt").stat().st_mtime
            assert os.waitstatus_to_exitcode(status) == 124, job
            assert job.report["culprits"] == [16383], job
            print(f"fault to report: {reported - began:.1f} s, to exit: {ended - began:.1f} s")
            print(f"at most {usage.ru_maxrss / 1e6 * 1024:.0f} MB")


resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
if sys.argv[1:] != ["links"]:
    over_srun()
many_links()
