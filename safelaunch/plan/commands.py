"""The srun and torchrun lines."""

from __future__ import annotations

from ..base import timings
from ..base.addresses import bracketed
from ..sites.site import number
from .request import Request
from .variables import Endpoint

SRUN_FAILED = 118  # the exit code that we ask srun to give for a fault of its own
_PER_TASK = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_NTASKS_PER_GPU"),
    *("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK"),
    *("SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_NTASKS_PER_SOCKET", "SLURM_NTASKS_PER_CORE"),
)


def srun(request: Request) -> tuple[list[str], dict[str, str]]:
    environ, settings, site, plan = request.environ, request.settings, request.site, request.plan
    # A shell that is itself a step, or that submitted this job, has left its CPU mask behind.
    env = {name: value for name, value in environ.items() if not name.startswith("SLURM_CPU_BIND")}
    if not site.overlap and "mask_cpu" not in environ.get("SLURM_CPU_BIND", ""):
        env = dict(environ)
    nodes = plan.launch.nodes
    argv = ["srun", f"--nodes={nodes}", f"--ntasks={plan.supervisors}"]
    cpus = number(environ, "SRUN_CPUS_PER_TASK") or number(environ, "SLURM_CPUS_PER_TASK")
    if plan.regrouped:  # One task starts a node's ranks, and gets all that theirs would have had.
        cpus *= min(site.tasks_per_node)
        argv.append("--ntasks-per-node=1")
        if "SLURM_GPUS_PER_TASK" in env or "SLURM_NTASKS_PER_GPU" in env:
            argv.append(f"--gpus-per-node={site.gpus}")
        env = {name: value for name, value in env.items() if name not in _PER_TASK}
        if not settings.devices:
            env["SAFELAUNCH_DEVICES"] = str(plan.launch.devices)
    argv += [f"--cpus-per-task={cpus}"] if cpus else []  # Slurm 22.05 and 23.02 do not inherit it.
    argv += ["--overlap"] if site.overlap else []
    # We end the step ourselves, once the verdict is in; and never queue for it in silence.
    argv += ["--export=ALL", "--kill-on-bad-exit=0", "--wait=0"]
    argv.append(f"--immediate={timings.SRUN_QUEUES:.0f}")
    env["SLURM_EXIT_ERROR"] = str(SRUN_FAILED)
    return [*argv, *settings.srun_args, *request.own_command], env


def torchrun(request: Request, endpoint: Endpoint, logs: str) -> list[str]:
    settings, plan, elastic = request.settings, request.plan, request.is_elastic
    options = [f"--nproc_per_node={plan.launch.devices}"]
    if settings.nodes:
        least, most = settings.nodes
        options.append(f"--nnodes={least}:{most}" if elastic else f"--nnodes={most}")
    elif "PET_NNODES" not in request.environ:
        options.append(f"--nnodes={plan.launch.nodes}")
    has_backend = "PET_RDZV_BACKEND" in request.environ or request.arguments.torchrun_value(
        "rdzv_backend"
    )
    host, port = bracketed(endpoint.address), endpoint.port
    if not request.rdzv_endpoint:
        static = [f"--master_addr={host}", f"--master_port={port}"]
        options += [f"--rdzv_endpoint={host}:{port}"] if elastic or has_backend else static
    if elastic and not has_backend:
        options.append("--rdzv_backend=c10d")
    if not elastic:
        options.append(f"--node_rank={plan.node}")
    elif settings.restarts:  # To admit or lose a node, torchrun must restart the ranks.
        options.append(f"--max_restarts={settings.restarts}")
    options += ["--tee=3", f"--log_dir={logs}"] if logs else []
    launcher = [request.command.python, "-m", "torch.distributed.run", *options]
    return [*launcher, *request.arguments.torchrun, "--no_python", "--", *request.command.argv]
