"""Two ranks under each launcher that is installed: start to exit, memory, CPU, and a deadlock."""

import statistics
import time

import psutil
from common import BIN, LAUNCHERS, Job, folder_with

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
WATCH_FOR = 10


def start(name, folder):
    return Job([*LAUNCHERS[name].split(), "train.py"], folder, program=[])


def start_to_exit(name):
    times = []
    with folder_with("") as folder:
        for _ in range(3):
            began = time.perf_counter()
            with start(name, folder) as job:
                assert job.process.wait() == 0, job
                times.append(time.perf_counter() - began)
    return statistics.median(times)


def cpu_seconds(pid, threads):
    return (
        sum(int(open(f"/proc/{pid}/task/{t}/schedstat").read().split()[0]) for t in threads) / 1e9
    )


def while_watching(name, script):
    """PSS in MB and percent of a core, of every process but the ranks, and of their probes."""
    with folder_with(script) as folder, start(name, folder) as job:
        ranks = {int(word) for word in job.prints("rank ", 2).out.split() if word.isdigit()}
        time.sleep(3)
        own = [psutil.Process(pid) for pid in set(job.survivors()) - ranks]
        threads = {process.pid: [thread.id for thread in process.threads()] for process in own}
        if name == "safelaunch":  # a probe is its process's second thread
            threads.update({pid: [psutil.Process(pid).threads()[1].id] for pid in ranks})
        before = sum(cpu_seconds(*pair) for pair in threads.items())
        time.sleep(WATCH_FOR)
        used = sum(cpu_seconds(*pair) for pair in threads.items()) - before
        return sum(process.memory_full_info().pss for process in own) / 1e6, used / WATCH_FOR * 100


def fault_to_exit(name):
    with folder_with(DEADLOCK) as folder, start(name, folder) as job:
        job.prints("fault", 2)
        began = time.perf_counter()
        while job.is_running and time.perf_counter() - began < WATCH_FOR:
            time.sleep(0.02)
        return f"over {WATCH_FOR} s" if job.is_running else f"{time.perf_counter() - began:.1f} s"


print("launcher           start to exit   PSS, idle   CPU, idle   CPU, training   deadlock ended")
for name, line in LAUNCHERS.items():
    if (BIN / line.split()[0]).exists():
        memory, idle = while_watching(name, SLEEPS)
        training = while_watching(name, STEPS)[1]
        figures = f"{start_to_exit(name):11.3f} s {memory:8.0f} MB {idle:9.2f} % {training:13.2f} %"
        print(f"{name:18} {figures}   {fault_to_exit(name)}", flush=True)
