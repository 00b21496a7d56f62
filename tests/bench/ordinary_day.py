"""A dozen everyday crashes on four ranks, and 200 MB of logs, beside torchrun.

python tests/bench/ordinary_day.py
"""

import subprocess
import time

from common import Job, folder_with

START = """\
import argparse, os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, model = dist.get_rank(), torch.nn.Linear(4, 2)
dist.barrier()
"""
WORKER = "list(torch.utils.data.DataLoader(range(9), num_workers=1, collate_fn=lambda _: {}))"
# Each has its line of the script, and the words that tell what went wrong.
CRASHES = {
    "a shape, on all ranks": ("model(torch.ones(3, 5))", "cannot be multiplied"),
    "a KeyError on one": ("rank == 2 and {}['lr']", "KeyError: 'lr'"),
    "a missing module": ("import flash_attn", "No module named 'flash_attn'"),
    "a SyntaxError": ("def f(:", "SyntaxError"),
    "an unknown option": ("argparse.ArgumentParser().parse_args(['--lr'])", "arguments: --lr"),
    "a checkpoint that differs": (
        "model.load_state_dict(torch.nn.Linear(4, 3).state_dict())",
        "size mismatch for weight",
    ),
    "a missing file on one": ("rank == 0 and torch.load('last.pt')", "'last.pt'"),
    "an error in a worker": ("rank == 1 and " + WORKER.format("int('n/a')"), "'n/a'"),
    "a killed worker": ("rank == 1 and " + WORKER.format("os.kill(os.getpid(), 9)"), "killed by"),
    "a segfault on one": ("rank == 3 and __import__('ctypes').string_at(0)", "SIGSEGV"),
    "SIGKILL on one": ("rank == 1 and (time.sleep(2), os.kill(os.getpid(), 9))", "SIGKILL"),
    "sys.exit with a message": ("rank == 0 and sys.exit('loss is NaN')", "loss is NaN"),
}
PRINTS = "import sys\nfor _ in range(1000): sys.stdout.write(('x' * 99 + '\\n') * 1000)"
TORCHRUN = "python -m torch.distributed.run --standalone"
SCREEN = 24


def crash(launcher, line, words):
    """The lines printed, how far from the end the error is, and if the last screen has its line."""
    with folder_with(f"{START}{line}\ndist.barrier()\n") as folder:
        with Job([*launcher.split(), "train.py"], folder, program=[]) as job:
            job.wait()
            lines = job.err.splitlines()[::-1]
    distance = next((at + 1 for at, each in enumerate(lines) if words in each), "absent")
    has_line = any("train.py:5" in each or 'train.py", line 5' in each for each in lines[:SCREEN])
    return f"{len(lines):6} {distance:>9} {'yes' if has_line else 'no':>10}"


def logs(launcher):
    with folder_with(PRINTS) as folder:
        began = time.perf_counter()
        with Job(
            [*launcher.split(), "train.py"], folder, program=[], stdout=subprocess.PIPE
        ) as job:
            size = sum(map(len, iter(lambda: job.process.stdout.read(1 << 20), b"")))
            assert job.wait() == 0
    return f"{time.perf_counter() - began:.1f} s for {size / 1e6:.0f} MB"


print(f"{'':28}{'safelaunch':^27}{'torchrun':^27}")
print(f"{'':28}" + f"{'lines':>6} {'from end':>9} {'your line':>10}" * 2)
for name, row in CRASHES.items():
    launchers = "safelaunch --devices 4", f"{TORCHRUN} --nproc_per_node=4"
    print(f"{name:28}" + "".join(crash(each, *row) for each in launchers), flush=True)
print("safelaunch --log-ranks:", logs("safelaunch --devices 2 --log-ranks"))
print("torchrun --tee:", logs(f"{TORCHRUN} --nproc_per_node=2 --tee=3 --log_dir=logs"))
