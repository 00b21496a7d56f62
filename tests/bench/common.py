"""What the benchmarks share."""

import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from harness import BIN, Job, wait_for

__all__ = ["BIN", "LAUNCHERS", "Job", "folder_with", "interval", "wait_for"]

LAUNCHERS = {
    "safelaunch": "safelaunch --devices 2",
    "torchrun": "torchrun --standalone --nproc_per_node=2",
    "fabric run": "fabric run --accelerator=cpu --devices=2",
    "accelerate launch": "accelerate launch --multi_gpu --num_processes=2 --gpu_ids=all",
    "ft_launcher": "ft_launcher --standalone --nproc_per_node=2",
}


@contextlib.contextmanager
def folder_with(script):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(script)
        yield Path(folder)


def interval(values):
    """The mean, and half the width of its 95% interval (for ten values or more)."""
    return statistics.mean(values), 2.26 * statistics.stdev(values) / len(values) ** 0.5
