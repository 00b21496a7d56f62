"""The GPUs that a job may use, NVIDIA's or AMD's, and the variable that picks among them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from ..base import procfs
from ..base.blocking import ask

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


def visible(environ: Mapping[str, str], root: str = "") -> tuple[tuple[str, ...], str]:
    """Their names, and the variable whose names those are. `root` is for fixtures."""
    nvidias = sum(bool(re.fullmatch(r"nvidia[0-9]+", name)) for name in os.listdir(f"{root}/dev"))
    amds = 0 if nvidias else _count_amds(root)
    # torch on ROCm prefers these two. Slurm sets the second beside CUDA's on any kind of node.
    if not nvidias and HIP in environ:
        return _names(environ[HIP]), HIP
    if not nvidias and ROCR in environ and (amds or CUDA not in environ):
        return _names(environ[ROCR]), ROCR
    if CUDA in environ:
        return _names(environ[CUDA]), CUDA
    # nvidia-smi takes seconds on a large node, so it is asked only where there are no devices.
    if not nvidias:
        nvidias = len(re.findall(r"(?m)^GPU [0-9]+:", ask(["nvidia-smi", "-L"])))
    return tuple(map(str, range(nvidias or amds))), HIP if amds and not nvidias else CUDA


def _names(text: str) -> tuple[str, ...]:
    """As torch reads them: up to the first bad name, and none at all if one is repeated."""
    names = [name.strip() for name in text.split(",")]
    valid = [bool(re.fullmatch(r"[0-9]+|(GPU|MIG)-.+", name)) for name in names]
    names = names[: [*valid, False].index(False)]
    return tuple(names) if len(set(names)) == len(names) else ()


def _count_amds(root: str) -> int:
    """The kernel lists CPUs there too, and GPUs that a container has not been given."""
    count, nodes = 0, f"{root}/sys/class/kfd/kfd/topology/nodes"
    for node in os.listdir(nodes) if os.path.isdir(nodes) else ():
        words = procfs.read(f"{nodes}/{node}/properties").decode(errors="replace").split()
        facts = dict(zip(words[::2], words[1::2]))
        device = f"{root}/dev/dri/renderD{facts.get('drm_render_minor')}"
        is_given = os.path.exists(device) or not os.path.isdir(f"{root}/dev/dri")
        count += facts.get("simd_count", "0") != "0" and is_given
    return count


def choose(names: Sequence[str], variable: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that leave a job only those GPUs."""
    chosen = {variable: ",".join(names)}
    if variable != CUDA and CUDA in environ:  # HIP reads it too, among those that ROCR leaves.
        chosen[CUDA] = ",".join(names if variable == HIP else map(str, range(len(names))))
    return chosen
