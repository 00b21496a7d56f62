"""The srun and torchrun lines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..config.cli import Line
from ..config.command import Command
from ..config.settings import Settings
from ..rendezvous.endpoints import Meeting
from ..sites.site import Site, number
from .plan import Plan

SRUN_FAILED = 118  # the exit code that we ask srun to give for a fault of its own
SRUN_WAITS = 4  # seconds, for resources that another step holds
_PER_TASK = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_NTASKS_PER_GPU"),
    *("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK"),
    *("SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_NTASKS_PER_SOCKET", "SLURM_NTASKS_PER_CORE"),
)


def srun(
    environ: Mapping[str, str], settings: Settings, site: Site, plan: Plan, inner: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    # A shell that is itself a step, or that submitted this job, has left its CPU mask behind.
    env = {name: value for name, value in environ.items() if not name.startswith("SLURM_CPU_BIND")}
    if not site.overlap and "mask_cpu" not in environ.get("SLURM_CPU_BIND", ""):
        env = dict(environ)
    nodes = plan.launch.nodes
    argv = ["srun", f"--nodes={nodes}", f"--ntasks={plan.copies}"]
    cpus = number(environ, "SRUN_CPUS_PER_TASK") or number(environ, "SLURM_CPUS_PER_TASK")
    if plan.regrouped:  # one task for each node's ranks, with all that their tasks would have had
        cpus *= min(site.tasks_per_node)
        argv.append("--ntasks-per-node=1")
        if "SLURM_GPUS_PER_TASK" in env or "SLURM_NTASKS_PER_GPU" in env:
            argv.append(f"--gpus-per-node={site.gpus}")
        env = {name: value for name, value in env.items() if name not in _PER_TASK}
        env.update({"SAFELAUNCH_DEVICES": str(plan.launch.devices)} if not settings.devices else {})
    argv += [f"--cpus-per-task={cpus}"] if cpus else []  # Slurm 22.05 and 23.02 do not inherit it
    argv += ["--overlap"] if site.overlap else []
    # We end the step ourselves, once the verdict is in; and never queue for it in silence.
    argv += ["--export=ALL", "--kill-on-bad-exit=0", "--wait=0", f"--immediate={SRUN_WAITS}"]
    env["SLURM_EXIT_ERROR"] = str(SRUN_FAILED)
    return [*argv, *settings.srun_args, *inner], env


def is_elastic(environ: Mapping[str, str], settings: Settings) -> bool:
    if settings.nodes:
        return settings.nodes.least < settings.nodes.most
    least, _, most = environ.get("PET_NNODES", "").partition(":")
    return most not in ("", least)


def rdzv_endpoint(environ: Mapping[str, str], line: Line) -> str:
    given = [
        word.partition("=")[2] for word in line.torchrun if word.startswith("--rdzv_endpoint=")
    ]
    return given[-1] if given else environ.get("PET_RDZV_ENDPOINT", "")


def torchrun(
    environ: Mapping[str, str],
    settings: Settings,
    line: Line,
    command: Command,
    plan: Plan,
    meeting: Meeting,
    logs: str,
) -> list[str]:
    elastic = is_elastic(environ, settings)
    options = [f"--nproc_per_node={plan.launch.devices}"]
    if settings.nodes:
        least, most = settings.nodes
        options.append(f"--nnodes={least}:{most}" if elastic else f"--nnodes={most}")
    elif "PET_NNODES" not in environ:
        options.append(f"--nnodes={plan.launch.nodes}")
    backend = "PET_RDZV_BACKEND" in environ or any("--rdzv_backend=" in w for w in line.torchrun)
    if rdzv_endpoint(environ, line):
        options += ["--rdzv_backend=c10d"] if elastic and not backend else []
    elif elastic or backend:
        host = f"[{meeting.address}]" if ":" in meeting.address else meeting.address
        options += [f"--rdzv_endpoint={host}:{meeting.port}"]
        options += [] if backend else ["--rdzv_backend=c10d"]
    else:
        host = f"[{meeting.address}]" if ":" in meeting.address else meeting.address
        options += [f"--master_addr={host}", f"--master_port={meeting.port}"]
    if not elastic:
        options.append(f"--node_rank={plan.node}")
    if elastic and settings.restarts:  # to admit or lose a node, torchrun must restart the ranks
        options.append(f"--max_restarts={settings.restarts}")
    options += ["--tee=3", f"--log_dir={logs}"] if logs else []
    launcher = [command.python, "-m", "torch.distributed.run"]
    return [*launcher, *options, *line.torchrun, "--no_python", "--", *command.argv]
