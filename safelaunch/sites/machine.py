"""The facts about this machine that sites and plans are decided from."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from ..base import procfs
from ..base.blocking import ask, which
from .gpus import CUDA, visible

_SHELLS = ("bash", "sh", "zsh", "fish", "csh", "tcsh", "ksh", "dash")


class Machine(NamedTuple):
    host: str = "localhost"
    cpus: int = 1  # that this process may use
    all_cpus: int = 1
    gpus: tuple[str, ...] = ()  # the visible ones, as the next variable names them
    gpu_variable: str = CUDA
    srun: str | None = None
    slurm_task: str = ""  # "batch" or "shell", if that is what Slurm started above us
    slurm_gres: str = ""  # the job's GPUs per node, which no variable tells in an salloc shell
    batch_hosts: tuple[str, ...] = ()  # from PBS's or Grid Engine's host file
    flux_nodes: int = 0


def survey(environ: Mapping[str, str]) -> Machine:
    all_cpus = os.cpu_count() or 1
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else all_cpus
    cpus = min(cpus, procfs.cpu_quota() or cpus)
    machine = Machine(os.uname().nodename, cpus, all_cpus, *visible(environ))
    if job := environ.get("SLURM_JOB_ID"):
        gres = "" if "SLURM_PROCID" in environ else ask(["squeue", "-h", "-j", job, "-o", "%b"])
        task = _slurm_task(environ.get("SLURM_TASK_PID", ""))
        return machine._replace(srun=which("srun"), slurm_task=task, slurm_gres=gres.strip())
    if "FLUX_URI" in environ and "FLUX_TASK_RANK" not in environ:
        # A login shell may point at the system's instance, whose depth is 0: that is no job.
        depth, size = (ask(["flux", "getattr", key]).strip() for key in ("instance-level", "size"))
        return machine._replace(flux_nodes=int(size) if size.isdigit() and depth != "0" else 0)
    host_file = environ.get("PBS_NODEFILE") or environ.get("PE_HOSTFILE", "")
    if os.path.isfile(host_file) and os.access(host_file, os.R_OK):
        with open(host_file, errors="replace") as lines:
            return machine._replace(batch_hosts=tuple(w[0] for w in map(str.split, lines) if w))
    return machine


def cache_folder(environ: Mapping[str, str]) -> str:
    root = environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(root, "safelaunch")


def _slurm_task(pid: str) -> str:
    """Slurm's variables leak into nested jobs and shells; the processes above us do not."""
    if not (task := int(pid) if re.fullmatch("[0-9]{1,9}", pid) else 0):
        return ""
    if "".join(_command_line(procfs.stat(task).parent)).endswith(".batch]"):
        return "batch"
    program, *arguments = _command_line(task)
    interactive = all(word.startswith("-") and word != "-c" for word in arguments)
    return "shell" if os.path.basename(program).lstrip("-") in _SHELLS and interactive else ""


def _command_line(pid: int) -> list[str]:
    return os.fsdecode(procfs.read(f"/proc/{pid}/cmdline")).rstrip("\0 ").split("\0")
