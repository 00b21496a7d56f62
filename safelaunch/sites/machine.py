"""Collects the facts about this machine that environment variables alone do not give.

`survey` reads /proc and may run the scheduler's commands. It does so once, before the launch, so
that detecting the `Site` and deciding the `Plan` need no access to the system.
"""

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

_MPI_RANK_VARIABLES = ("PMI_RANK", "MV2_COMM_WORLD_RANK", "PALS_RANKID", "OMPI_COMM_WORLD_RANK")
_MANY_THREADS = 4096  # A limit on threads that is below this counts as low.
_SHELLS = ("bash", "sh", "zsh", "fish", "csh", "tcsh", "ksh", "dash")


class Machine(NamedTuple):
    """The facts about this host, and about the processes that started us."""

    host: str = "localhost"
    cpus: int = 1  # how many this process may use
    all_cpus: int = 1  # how many the host has
    gpus: tuple[str, ...] = ()  # the visible ones, by the names that `gpu_variable` uses
    gpu_variable: str = CUDA
    # The limit on threads is low, so the probe's thread in every worker process might use it up.
    has_few_threads: bool = False
    srun: str | None = None  # its path; None outside Slurm, or if it is not on PATH
    slurm_task: str = ""  # "batch" or "shell", if that is what Slurm started above us
    slurm_gres: str = ""  # the job's GPUs per node, which no variable gives in an salloc shell
    slurm_details: str = ""  # `scontrol -d show job`, if the nodes may differ in their GPUs
    batch_hosts: tuple[str, ...] = ()  # from PBS's or Grid Engine's host file
    has_hydra: bool = False  # This batch shell's `mpirun` is MPICH's or Intel's, not Open MPI's.
    flux_nodes: int = 0  # the nodes of the Flux job whose shell we are in; 0 if there is none
    hydra: str = ""  # the address of the `mpiexec` above us, which no other running launch has
    starter: str = ""  # identifies the process that started the MPI tasks on this host


def survey(environ: Environ) -> Machine:
    """Return the facts about this machine. This may block on the scheduler or on nvidia-smi."""
    machine = _hardware(environ)
    if environ.keys() & _MPI_RANK_VARIABLES:
        machine = _with_mpi_facts(machine)
    elif environ.keys() & {"PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE"}:
        version = ask("mpirun", "--version")
        machine = machine._replace(has_hydra=bool(re.search("HYDRA|Intel", version)))
    if job := environ.get("SLURM_JOB_ID"):
        return _with_slurm_facts(machine, job, environ)
    if "FLUX_URI" in environ and "FLUX_TASK_RANK" not in environ:
        # A login shell may point at the system's Flux instance, whose depth is 0. That is no job.
        depth, size = (ask("flux", "getattr", key).strip() for key in ("instance-level", "size"))
        return machine._replace(flux_nodes=int(size) if size.isdigit() and depth != "0" else 0)
    host_file = environ.get("PBS_NODEFILE") or environ.get("PE_HOSTFILE", "")
    listed = os.fsdecode(procfs.read(host_file)) if os.path.isfile(host_file) else ""
    return machine._replace(batch_hosts=tuple(re.findall(r"(?m)^\s*(\S+)", listed)))


def cache_folder(environ: Environ) -> str:
    """Return the path of safelaunch's folder in the user's cache. It may not exist yet.

    It holds what other safelaunch processes must find, such as the index of recent reports and the
    result of the GPU check.
    """
    root = environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(root, "safelaunch")


def _hardware(environ: Environ) -> Machine:
    """Return a `Machine` with only its name, its CPUs, its GPUs and its limit on threads."""
    all_cpus = os.cpu_count() or 1
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else all_cpus
    cpus = min(cpus, cpu_quota() or cpus)
    thread_limits = (resource.getrlimit(resource.RLIMIT_NPROC)[0], most_tasks())
    gpus, gpu_variable = visible(environ)
    return Machine(
        host=os.uname().nodename,
        cpus=cpus,
        all_cpus=all_cpus,
        gpus=gpus,
        gpu_variable=gpu_variable,
        has_few_threads=any(0 < limit < _MANY_THREADS for limit in thread_limits),
    )


def _with_mpi_facts(machine: Machine) -> Machine:
    """Add what identifies an MPI launch. MPICH's variables do not, so our ancestors have to."""
    above = ancestors(os.getpid())
    command_lines = "\n".join(" ".join(command_line(pid)) for pid in above)
    proxy = re.search(r"hydra_pmi_proxy .*--control-port (\S+)", command_lines)
    # The nearest ancestor that has no rank of its own is the one that started the tasks.
    without_a_rank = (pid for pid in above if not procfs.environ(pid).keys() & _MPI_RANK_VARIABLES)
    pid = next(without_a_rank, 0)
    starter = f"{machine.host} {pid} {procfs.stat(pid).started}" if pid > 1 else ""
    return machine._replace(hydra=proxy[1] if proxy else "", starter=starter)


def _with_slurm_facts(machine: Machine, job: str, environ: Environ) -> Machine:
    """Add srun's path, the kind of Slurm task that we are in, and what Slurm says of the GPUs."""
    gres = "" if "SLURM_PROCID" in environ else ask("squeue", "-h", "-j", job, "-o", "%b")
    machine = machine._replace(
        srun=shutil.which("srun"), slurm_gres=gres.strip(), slurm_task=_slurm_task(environ)
    )
    # With --gpus the job has only a total, which Slurm may spread unevenly over the nodes.
    may_be_uneven = "SLURM_GPUS" in environ and environ.get("SLURM_JOB_NUM_NODES", "1") != "1"
    # A task need not ask if it is a rank itself, and so starts no others, or if the safelaunch that
    # ran its srun has already asked.
    tasks_are_ranks = environ.get("SLURM_STEP_NUM_TASKS") != environ.get("SLURM_STEP_NUM_NODES")
    task_must_ask = not tasks_are_ranks and "SAFELAUNCH_LEADER" not in environ
    if may_be_uneven and (machine.slurm_task or task_must_ask):
        return machine._replace(slurm_details=ask("scontrol", "-d", "show", "job", job))
    return machine


def _slurm_task(environ: Environ) -> str:
    """Return "batch" in a batch script, "shell" in an interactive shell of Slurm's, and else "".

    This is judged from the processes above us, because Slurm's variables leak into nested jobs
    and shells.
    """
    pid_text = environ.get("SLURM_TASK_PID", "")
    task = int(pid_text) if re.fullmatch("[0-9]{1,9}", pid_text) else 0
    # The slurmstepd above a batch script has a title that ends in `[JOB.batch]`.
    if task and "".join(command_line(procfs.stat(task).parent)).endswith(".batch]"):
        return "batch"
    candidates = [task]
    if "SLURM_PTY_PORT" in environ:
        # In a container with its own pids, SLURM_TASK_PID is not one of our ancestors.
        candidates += ancestors(os.getpid())
    return "shell" if any(_is_an_interactive_shell(pid) for pid in candidates if pid) else ""


def _is_an_interactive_shell(pid: int) -> bool:
    """Return whether a process is a shell that was given no script and no `-c` command."""
    program, *arguments = command_line(pid)
    has_no_script = all(word.startswith("-") and word != "-c" for word in arguments)
    return os.path.basename(program).lstrip("-") in _SHELLS and has_no_script
