"""What the benchmarks share."""

import contextlib
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from support.harness import BIN, ROOT, Job, wait_for
from versions import make_environment

__all__ = ["BIN", "LAUNCHERS", "ROOT", "Job", "folder_with", "installed_from_a_wheel", "wait_for"]

LAUNCHERS = {
    "safelaunch": "safelaunch --devices 2",
    "torchrun": "python -m torch.distributed.run --standalone --nproc_per_node=2",
    "fabric run": "fabric run --accelerator=cpu --devices=2",
    "accelerate launch": "accelerate launch --multi_gpu --num_processes=2 --gpu_ids=all",
    "ft_launcher": "ft_launcher --standalone --nproc_per_node=2",
}


@contextlib.contextmanager
def folder_with(script):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(script)
        yield Path(folder)


@contextlib.contextmanager
def installed_from_a_wheel():
    """An environment's bin folder. It sees the tests' packages, but not their start-up hooks."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "source")
        shutil.copytree(ROOT / "safelaunch", source / "safelaunch")
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, source)
        python = make_environment(sys.executable, f"{folder}/env", source)
        (packages,) = Path(folder).glob("env/lib/*/site-packages")
        (packages / "torch.pth").write_text(sysconfig.get_paths()["purelib"])
        yield Path(python).parent
