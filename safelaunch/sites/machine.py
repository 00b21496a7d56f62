"""The facts about this machine that sites and plans are decided from."""

from __future__ import annotations

import os
import re
import resource
import shutil
from typing import NamedTuple

from ..base import procfs
from ..base.blocking import ask
from ..base.procfs import ancestors, command_line, cpu_quota, most_tasks
from ..base.types import Environ
from .visible_gpus import CUDA, visible

_MPI_RANKS = ("PMI_RANK", "MV2_COMM_WORLD_RANK", "PALS_RANKID", "OMPI_COMM_WORLD_RANK")
_MANY_THREADS = 4096
_SHELLS = ("bash", "sh", "zsh", "fish", "csh", "tcsh", "ksh", "dash")


class Machine(NamedTuple):
    host: str = "localhost"
    cpus: int = 1  # that this process may use
    all_cpus: int = 1
    gpus: tuple[str, ...] = ()  # the visible ones, as the next variable names them
    gpu_variable: str = CUDA
    has_few_threads: bool = False  # One more in each worker might use up the limit.
    srun: str | None = None
    slurm_task: str = ""  # "batch" or "shell", if that is what Slurm started above us
    slurm_gres: str = ""  # the job's GPUs per node, which no variable tells in an salloc shell
    slurm_details: str = ""  # `scontrol -d show job`, where the nodes' GPUs may be uneven
    batch_hosts: tuple[str, ...] = ()  # from PBS's or Grid Engine's host file
    has_hydra: bool = False  # the `mpirun` of this batch shell is MPICH's or Intel's
    flux_nodes: int = 0
    hydra: str = ""  # the address of the `mpiexec` above us, which no other running launch has
    starter: str = ""  # the process on this host that has started us and our fellow copies


def survey(environ: Environ) -> Machine:
    all_cpus = os.cpu_count() or 1
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else all_cpus
    cpus = min(cpus, cpu_quota() or cpus)
    limits = (resource.getrlimit(resource.RLIMIT_NPROC)[0], most_tasks())
    has_few_threads = any(0 < each < _MANY_THREADS for each in limits)
    machine = Machine(os.uname().nodename, cpus, all_cpus, *visible(environ), has_few_threads)
    if environ.keys() & _MPI_RANKS:
        machine = _under_mpi(machine)
    elif environ.keys() & {"PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE"}:
        version = ask("mpirun", "--version")
        machine = machine._replace(has_hydra=bool(re.search("HYDRA|Intel", version)))
    if job := environ.get("SLURM_JOB_ID"):
        return _in_slurm(machine, job, environ)
    if "FLUX_URI" in environ and "FLUX_TASK_RANK" not in environ:
        # A login shell may point at the system's instance, whose depth is 0: that is no job.
        depth, size = (ask("flux", "getattr", key).strip() for key in ("instance-level", "size"))
        return machine._replace(flux_nodes=int(size) if size.isdigit() and depth != "0" else 0)
    host_file = environ.get("PBS_NODEFILE") or environ.get("PE_HOSTFILE", "")
    listed = os.fsdecode(procfs.read(host_file)) if os.path.isfile(host_file) else ""
    return machine._replace(batch_hosts=tuple(re.findall(r"(?m)^\s*(\S+)", listed)))


def cache_folder(environ: Environ) -> str:
    root = environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(root, "safelaunch")


def _under_mpi(machine: Machine) -> Machine:
    """MPICH's variables do not name the launch, so the processes above us must."""
    above = ancestors(os.getpid())
    lines = "\n".join(" ".join(command_line(pid)) for pid in above)
    hydra = "".join(re.findall(r"hydra_pmi_proxy .*--control-port (\S+)", lines)[:1])
    pid = next((each for each in above if procfs.environ(each).keys().isdisjoint(_MPI_RANKS)), 0)
    starter = f"{machine.host} {pid} {procfs.stat(pid).started}" if pid > 1 else ""
    return machine._replace(hydra=hydra, starter=starter)


def _in_slurm(machine: Machine, job: str, environ: Environ) -> Machine:
    gres = "" if "SLURM_PROCID" in environ else ask("squeue", "-h", "-j", job, "-o", "%b")
    machine = machine._replace(
        srun=shutil.which("srun"), slurm_gres=gres.strip(), slurm_task=_slurm_task(environ)
    )
    has_a_total = "SLURM_GPUS" in environ and environ.get("SLURM_JOB_NUM_NODES", "1") != "1"
    # Copies need not ask if our own leader has, or if they are ranks and so start no others.
    are_ranks = environ.get("SLURM_STEP_NUM_TASKS") != environ.get("SLURM_STEP_NUM_NODES")
    if has_a_total and (machine.slurm_task or not (are_ranks or "SAFELAUNCH_LEADER" in environ)):
        return machine._replace(slurm_details=ask("scontrol", "-d", "show", "job", job))
    return machine


def _slurm_task(environ: Environ) -> str:
    """Slurm's variables leak into nested jobs and shells; the processes above us do not."""
    pid = environ.get("SLURM_TASK_PID", "")
    task = int(pid) if re.fullmatch("[0-9]{1,9}", pid) else 0
    if task and "".join(command_line(procfs.stat(task).parent)).endswith(".batch]"):
        return "batch"
    # In a container with pids of its own, that number names no process above us.
    shells = [task, *(ancestors(os.getpid()) if "SLURM_PTY_PORT" in environ else ())]
    return "shell" if any(map(_is_an_interactive_shell, filter(None, shells))) else ""


def _is_an_interactive_shell(pid: int) -> bool:
    program, *arguments = command_line(pid)
    has_no_script = all(word.startswith("-") and word != "-c" for word in arguments)
    return os.path.basename(program).lstrip("-") in _SHELLS and has_no_script
