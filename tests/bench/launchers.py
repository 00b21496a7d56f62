"""Two ranks under each launcher that is installed: start-up, memory, CPU, and a deadlock.

python tests/bench/launchers.py [safelaunch] [torchrun] ...
"""

import contextlib
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from common import BIN, LAUNCHERS, Job, folder_with, installed_from_a_wheel

STEPS = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
os.write(1, f"rank {os.getpid()} \\n".encode())
while True:
    dist.all_reduce(torch.ones(1))
    time.sleep(0.05)
"""
SLEEPS = 'import os, time\nos.write(1, f"rank {os.getpid()} \\n".encode())\ntime.sleep(999)'
DEADLOCK = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
os.write(1, b"fault\\n")
dist.barrier() if dist.get_rank() else dist.all_reduce(torch.ones(1))
"""
WATCH_FOR, ROUNDS = 10, 21


def start(name, folder, **options):
    env = {"PATH": f"{wheel}:{BIN}:/usr/bin:/bin"}
    return Job([*LAUNCHERS[name].split(), "train.py"], folder, env, program=[], **options)


def to_first_line(names):
    """Medians, until both ranks have printed. The launchers take turns, since speed drifts."""
    times = {name: [] for name in names}
    with folder_with("print('rank', flush=True)") as folder:
        for name in names * ROUNDS:
            began = time.perf_counter()
            with start(name, folder, stdout=subprocess.PIPE) as job:
                lines = [job.process.stdout.readline() for _ in range(2)]
                times[name].append(time.perf_counter() - began)
                assert b"rank" in lines[0] and job.wait() == 0, job
    return {name: statistics.median(each) for name, each in times.items()}


def cpu_seconds(own, probes):
    """A process's clock counts its threads that have come and gone, too."""
    clocks = (time.clock_gettime(~pid << 3 | 2) for pid in own)  # as clock_getcpuclockid gives
    threads = (Path(f"/proc/{pid}/task/{thread}/schedstat") for pid, thread in probes.items())
    return sum(clocks) + sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def supervision(name, job):
    """Every process but the ranks, and the thread of each rank's probe."""
    ranks = {int(word) for word in job.prints("rank ", 2).out.split() if word.isdigit()}
    probed = ranks if name == "safelaunch" else ()  # A probe is its process's second thread.
    return set(job.survivors()) - ranks, {p: psutil.Process(p).threads()[1].id for p in probed}


def memory(name):
    """PSS in MB. It runs alone, since PSS falls with each process that shares a library."""
    with folder_with(SLEEPS) as folder, start(name, folder) as job:
        own, _ = supervision(name, job)
        time.sleep(5)
        return sum(psutil.Process(pid).memory_full_info().pss for pid in own) / 1e6


def cpu(names, script):
    """Percent of a core. The launchers run side by side, so that they meet the same noise."""
    with folder_with(script) as folder, contextlib.ExitStack() as stack:
        parts = {n: supervision(n, stack.enter_context(start(n, folder))) for n in names}
        time.sleep(3)
        before = {name: cpu_seconds(*parts[name]) for name in names}
        time.sleep(2 * WATCH_FOR)
        return {n: (cpu_seconds(*parts[n]) - before[n]) / (2 * WATCH_FOR) * 100 for n in names}


def fault_to_exit(name):
    with folder_with(DEADLOCK) as folder, start(name, folder) as job:
        job.prints("fault", 2)
        began = time.perf_counter()
        while job.is_running and time.perf_counter() - began < WATCH_FOR:
            time.sleep(0.02)
        return f"over {WATCH_FOR} s" if job.is_running else f"{time.perf_counter() - began:.1f} s"


print("launcher           to first line   PSS, idle   CPU, idle   CPU, training   deadlock ended")
with installed_from_a_wheel() as wheel:
    names = [n for n in sys.argv[1:] or LAUNCHERS if (BIN / LAUNCHERS[n].split()[0]).exists()]
    seconds, idle, training = to_first_line(names), cpu(names, SLEEPS), cpu(names, STEPS)
    for name in names:
        row = f"{seconds[name]:11.3f} s {memory(name):8.1f} MB"
        row += f" {idle[name]:9.2f} % {training[name]:13.2f} %"
        print(f"{name:18} {row}   {fault_to_exit(name)}", flush=True)
