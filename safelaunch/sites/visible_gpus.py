"""Finds the NVIDIA or AMD GPUs that a job may use, without importing torch.

A GPU's name is its entry in CUDA_VISIBLE_DEVICES or AMD's equivalents: an index or a UUID.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from itertools import takewhile

from ..base import procfs
from ..base.blocking import ask
from ..base.types import Environ

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


def visible(environ: Environ, root: str = "") -> tuple[tuple[str, ...], str]:
    """Return the names of the visible GPUs, and the variable that selects GPUs by those names.

    Tests pass `root`, a folder that stands in for `/`.
    """
    nvidia_count = len(glob.glob(f"{root}/dev/nvidia[0-9]*"))
    amd_count = 0
    if not nvidia_count:
        amd_count = _count_amd_gpus(root)
        # torch on ROCm prefers HIP and ROCR. But Slurm sets ROCR beside CUDA on any kind of node.
        if HIP in environ:
            return _parse_names(environ[HIP]), HIP
        if ROCR in environ and (amd_count or CUDA not in environ):
            return _parse_names(environ[ROCR]), ROCR
        # nvidia-smi takes seconds on a large node, so it runs only if /dev shows no GPU.
        if environ.get(CUDA) != "":
            nvidia_count = len(re.findall(r"(?m)^GPU [0-9]+:", ask("nvidia-smi", "-L")))
    if CUDA in environ:
        names = _parse_names(environ[CUDA])
        if not nvidia_count:  # With no GPUs to count, we cannot tell which indexes exist.
            return names, CUDA
        # torch stops at the first index that is too high.
        existing = takewhile(lambda name: not name.isdecimal() or int(name) < nvidia_count, names)
        return tuple(existing), CUDA
    variable = HIP if amd_count and not nvidia_count else CUDA
    return tuple(map(str, range(nvidia_count or amd_count))), variable


def _parse_names(text: str) -> tuple[str, ...]:
    """Parse a list of GPUs as torch does: up to the first bad name, and none if one is repeated."""
    is_valid = re.compile("[0-9]+|(GPU|MIG)-.+").fullmatch
    names = tuple(takewhile(is_valid, map(str.strip, text.split(","))))
    return names if len(set(names)) == len(names) else ()


def _count_amd_gpus(root: str) -> int:
    """Return the number of usable AMD GPUs in the kernel's topology.

    The kernel also lists CPUs there, and GPUs that a container has not been given.
    """
    count = 0
    for path in glob.glob(f"{root}/sys/class/kfd/kfd/topology/nodes/*/properties"):
        words = procfs.read(path).decode(errors="replace").split()
        properties = dict(zip(words[::2], words[1::2]))
        is_a_gpu = properties.get("simd_count", "0") != "0"
        device = f"{root}/dev/dri/renderD{properties.get('drm_render_minor')}"
        is_accessible = os.path.exists(device) or not os.path.isdir(f"{root}/dev/dri")
        if is_a_gpu and is_accessible:
            count += 1
    return count


def choose(names: Sequence[str], variable: str, environ: Environ) -> dict[str, str]:
    """Return the variables to set so that a process sees only the named GPUs.

    This confines the ranks, or a check of the GPUs, to those that the job is to use.
    """
    chosen = {variable: ",".join(names)}
    if variable != CUDA and CUDA in environ:
        # HIP reads CUDA's variable too, and applies it to the GPUs that ROCR has left visible.
        chosen[CUDA] = ",".join(names if variable == HIP else map(str, range(len(names))))
    return chosen
