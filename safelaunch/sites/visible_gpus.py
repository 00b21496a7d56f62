"""The GPUs that a job may use, NVIDIA's or AMD's, and the variable that picks among them."""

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
    """Their names, and the variable whose names those are. `root` is for fixtures."""
    nvidias = len(glob.glob(f"{root}/dev/nvidia[0-9]*"))
    amds = 0 if nvidias else _count_amds(root)
    # torch on ROCm prefers these two. Slurm sets the second beside CUDA's on any kind of node.
    if not nvidias and HIP in environ:
        return _names(environ[HIP]), HIP
    if not nvidias and ROCR in environ and (amds or CUDA not in environ):
        return _names(environ[ROCR]), ROCR
    # nvidia-smi takes seconds on a large node, so it is asked only where there are no devices.
    if not nvidias and environ.get(CUDA) != "":
        nvidias = len(re.findall(r"(?m)^GPU [0-9]+:", ask("nvidia-smi", "-L")))
    if CUDA in environ:
        # torch stops at the first number that is too high. With no devices, we cannot tell.
        names = _names(environ[CUDA])
        exist = takewhile(lambda name: not name.isdecimal() or int(name) < nvidias, names)
        return tuple(exist) if nvidias else names, CUDA
    return tuple(map(str, range(nvidias or amds))), HIP if amds and not nvidias else CUDA


def _names(text: str) -> tuple[str, ...]:
    """As torch reads them: up to the first bad name, and none at all if one is repeated."""
    is_valid = re.compile("[0-9]+|(GPU|MIG)-.+").fullmatch
    names = tuple(takewhile(is_valid, map(str.strip, text.split(","))))
    return names if len(set(names)) == len(names) else ()


def _count_amds(root: str) -> int:
    """The kernel lists CPUs there too, and GPUs that a container has not been given."""
    count = 0
    for path in glob.glob(f"{root}/sys/class/kfd/kfd/topology/nodes/*/properties"):
        words = procfs.read(path).decode(errors="replace").split()
        facts = dict(zip(words[::2], words[1::2]))
        device = f"{root}/dev/dri/renderD{facts.get('drm_render_minor')}"
        is_given = os.path.exists(device) or not os.path.isdir(f"{root}/dev/dri")
        count += facts.get("simd_count", "0") != "0" and is_given
    return count


def choose(names: Sequence[str], variable: str, environ: Environ) -> dict[str, str]:
    """The variables that leave a job only those GPUs."""
    chosen = {variable: ",".join(names)}
    if variable != CUDA and CUDA in environ:  # HIP reads it too, among those that ROCR leaves.
        chosen[CUDA] = ",".join(names if variable == HIP else map(str, range(len(names))))
    return chosen
