"""What each process that we start is given: its variables, and srun's or torchrun's line."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..base import timings
from ..base.addresses import bracketed
from ..base.iterables import without
from ..base.launch import StartedBy, Starts
from ..base.types import Environ, Json
from ..probe import BOOT_FOLDER
from ..sites import slurm, visible_gpus
from ..sites.site import Site, number
from .plan import Plan
from .request import Request

SOCKET_PREFIX = "safelaunch-job-"
PROBE = "SAFELAUNCH_PROBE"
PROBE_PID = "SAFELAUNCH_PROBE_PID"  # the process that we started, in which the probe starts at once
TOKEN = "SAFELAUNCH_TOKEN"
HOW_TO_LINK = (
    "give all nodes the same secret in SAFELAUNCH_TOKEN, or a home folder that they share, and let "
    "them connect to each other"
)
_FOR_OUR_SRUN = "SAFELAUNCH_(LEADER|DEVICES|SHAPE|NOTIFY|ENV)|SLURM_EXIT_ERROR"
_DEBUG = {"NCCL_DEBUG": "INFO", "TORCH_DISTRIBUTED_DEBUG": "INFO", "TORCH_CPP_LOG_LEVEL": "INFO"}
_RANK_VARIABLES = "(LOCAL_)?(RANK|WORLD_SIZE)|GROUP_RANK|TORCHELASTIC_.*"
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy")
_MOST_NO_PROXY = 256  # More hosts might not fit the 128 KiB that a variable may have.


class Note(NamedTuple):
    text: str
    variable: str = ""  # whose change it tells of; --env would undo that change


class Endpoint(NamedTuple):
    """Where the ranks meet. An empty field leaves its variable as it is."""

    address: str = ""
    port: int = 0
    interface: str = ""  # for GLOO_SOCKET_IFNAME
    notes: tuple[Note, ...] = ()


class Run(NamedTuple):
    """What is known only once the job is about to start."""

    id: str = "(chosen at launch)"
    agreed_id: str = ""  # the leader's, if it has told us
    attempt: int = 0
    socket: str = "(chosen at launch)"
    endpoint: Endpoint = Endpoint()
    env_fixes: Mapping[str, str] = {}  # from the preflight
    invitation: str = ""  # to the leader's link, for the supervisors under our srun
    folder: str = ""  # for the report and the logs
    started: float = 0.0  # by the wall clock
    supervisor: int = 0  # its pid


class Invocation(NamedTuple):
    argv: list[str]
    envs: list[dict[str, str]]  # one for each process
    notes: Sequence[Note] = ()


def build(request: Request, run: Run) -> tuple[list[dict[str, str]], list[Note]]:
    """One environment for each process that we start."""
    settings, command, site, plan = request.settings, request.command, request.site, request.plan
    env = {**request.environ, **run.env_fixes}
    notes = list[Note]()
    if plan.started_by is StartedBy.OUR_SRUN:
        env = without(env, _FOR_OUR_SRUN)
    if not site.owns_rendezvous and not command.is_launcher:
        _drop_strays(env, plan, notes)
    if "SLURM_NTASKS" in env and (plan.starts is Starts.TORCHRUN or settings.via == "local"):
        del env["SLURM_NTASKS"]  # With it, Lightning would wait for Slurm's tasks.
    env.update(SAFELAUNCH_RUN_ID=run.id, SAFELAUNCH_RESTART_COUNT=str(run.attempt))
    if settings.no_probe:  # The probe does better, and keeps lines whole.
        env.setdefault("PYTHONUNBUFFERED", "1")
    _meet(env, run.endpoint, site, notes)
    _share_the_node(env, request, notes)
    if site.name == "SageMaker" and (interface := env.get("SM_NETWORK_INTERFACE_NAME")):
        env.setdefault("NCCL_SOCKET_IFNAME", interface)  # AWS's own launcher does so.
    env.update(_DEBUG if settings.debug else {})
    if plan.starts.leaves_ranks_to_another:
        each = [env]
    else:
        each = [_for_a_rank(env, site, plan, run, at) for at in range(plan.processes)]
    for env in each:
        env.update(settings.env)
        _add_probe(env, request, run)
    return each, notes


def _drop_strays(env: dict[str, str], plan: Plan, notes: list[Note]) -> None:
    strays = [name for name in env if re.fullmatch(_RANK_VARIABLES, name)]
    if "RANK" in env and "WORLD_SIZE" in env:  # Together they are meant: a shard's number, say.
        if plan.starts.is_the_users_command:
            return
        if plan.launch.ours and plan.starts is not Starts.TORCHRUN:
            replaced = "RANK={RANK} and WORLD_SIZE={WORLD_SIZE} are replaced".format_map(env)
            notes.append(Note(f"{replaced}, since safelaunch numbers these ranks"))
    if plan.starts.is_the_users_command and "NODE_RANK" in env and "WORLD_SIZE" in strays:
        strays.remove("WORLD_SIZE")  # This is how Lightning runs on several nodes by hand.
    if plan.starts.is_the_users_command and strays:
        names = ", ".join(sorted(strays))
        notes.append(
            Note(f"dropped {names}: no launcher has started other ranks (--env keeps one)")
        )
    for name in strays:
        del env[name]


def _meet(env: dict[str, str], endpoint: Endpoint, site: Site, notes: list[Note]) -> None:
    names = ("MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME")  # in the order of its fields
    env.update({name: str(value) for name, value in zip(names, endpoint) if value})
    if not any(env.get(name) or env.get(name.upper()) for name in _PROXIES):
        return
    listed = ",".join(env.get(name, "") for name in ("no_proxy", "NO_PROXY")).split(",")
    known = dict.fromkeys(filter(None, map(str.strip, listed)))
    ours = ["localhost", "127.0.0.1", "::1", env.get("MASTER_ADDR", "")]
    ours += site.hosts[:_MOST_NO_PROXY]
    if "*" not in known and (new := [h for h in dict.fromkeys(ours) if h and h not in known]):
        env["no_proxy"] = env["NO_PROXY"] = ",".join([*known, *new])
        notes.append(Note("added the job's own hosts to no_proxy"))


def _share_the_node(env: dict[str, str], request: Request, notes: list[Note]) -> None:
    settings, machine, plan = request.settings, request.machine, request.plan
    if settings.devices and settings.devices.picks and plan.launch.ours:
        variable = machine.gpu_variable
        env.update(visible_gpus.choose(request.gpus, variable, env))
        notes.append(Note(f"{variable}={env[variable]}, from --devices", variable))
    if plan.launch.devices > 1:
        mine = plan.launch.devices if plan.starts is Starts.TORCHRUN else plan.processes
        share = min(machine.cpus // mine, machine.all_cpus // plan.launch.devices)
        # A script written for torchrun may count on its one thread: a fork hangs beside more.
        threads = 1 if request.arguments.pasted else max(1, share)
        env.setdefault("OMP_NUM_THREADS", str(threads))


def _for_a_rank(env: Environ, site: Site, plan: Plan, run: Run, at: int) -> dict[str, str]:
    launch, rank, local = plan.launch, plan.first_rank + at, plan.first_local_rank + at
    values: Json = {"NODE_RANK": plan.node}
    if site.name != "torchrun" or plan.one_task_per_node:  # torchrun's own are right as they are.
        values.update(
            RANK=rank,
            ROLE_RANK=rank,
            LOCAL_RANK=local,
            GROUP_RANK=plan.node,
            WORLD_SIZE=launch.world,
            ROLE_WORLD_SIZE=launch.world,
            LOCAL_WORLD_SIZE=launch.devices,
            GROUP_WORLD_SIZE=launch.nodes or site.nodes,
        )
    if site.guessed_local_tasks:
        values = {n: values[n] for n in ("ROLE_RANK", "ROLE_WORLD_SIZE")}
    # As under torchrun. torch would let it override the user's value under the older name.
    on_errors = env.get("NCCL_ASYNC_ERROR_HANDLING", "1")
    defaults = {"ROLE_NAME": "default", "TORCH_NCCL_ASYNC_ERROR_HANDLING": on_errors}
    if site.name == slurm.NAME:
        values.update(
            SLURM_PROCID=rank,
            SLURM_LOCALID=local,
            SLURM_NTASKS=launch.world,
            SLURM_NTASKS_PER_NODE=launch.devices,  # Without it, Lightning refuses.
        )
    # Lightning requeues only when it sees Slurm, and it sees Slurm only when it sees no torchrun.
    if site.name != slurm.NAME or env.get("SLURM_JOB_NAME") in ("bash", "interactive"):
        defaults.update(
            TORCHELASTIC_RUN_ID=run.id,
            TORCHELASTIC_USE_AGENT_STORE="False",
            TORCHELASTIC_RESTART_COUNT="0",  # It keys torch's store, which is new in each attempt.
            TORCHELASTIC_MAX_RESTARTS="0",
        )
    return {**defaults, **env, **{name: str(value) for name, value in values.items()}}


def _add_probe(env: dict[str, str], request: Request, run: Run) -> None:
    settings, plan, launch = request.settings, request.plan, request.plan.launch
    shape = {}
    if launch.world and not request.site.guessed_local_tasks:
        shape = {
            "devices": launch.devices,
            "num_nodes": launch.nodes or launch.world // launch.devices,
        }
    if settings.no_probe:
        for key, value in shape.items():
            env.setdefault(f"PL_TRAINER_{key.upper()}", str(value))
        if plan.starts is not Starts.TORCHRUN:
            env.pop(PROBE, None)
            return
    config: Json = {
        "socket": run.socket,
        **shape,
        "elastic": plan.starts is Starts.TORCHRUN,
        "agent": settings.no_probe,
        "slurm_lone": launch.slurm and not launch.world,
        "only_below": request.machine.has_few_threads and run.supervisor,
        "saves": settings.restarts and (run.started or 1),
        "weight_checks": int(not settings.no_weight_checks),
        "secret": _may_link_by_store(request),
        "submit": not launch.world and os.fsencode("\0".join(request.for_another_job)).hex(),
        "flag": "|".join(request.command.devices_words),
        "unmasked": _gpus_before_masking(request),
        "made_up_local_rank": int(_makes_up_local_rank(request)),
        "launcher": int(plan.starts.is_any_launcher),
    }
    if plan.starts.leaves_ranks_to_another and (settings.log_ranks or settings.show_ranks):
        keeps = () if settings.log_ranks else settings.show_ranks or ()
        config["keeps"] = ",".join(map(str, keeps)) + ","
    env[PROBE] = " ".join(f"{name}={value}" for name, value in config.items() if value)
    others = env["PYTHONPATH"].split(os.pathsep) if env.get("PYTHONPATH") else []
    env["PYTHONPATH"] = os.pathsep.join([BOOT_FOLDER, *(p for p in others if p != BOOT_FOLDER)])


def _makes_up_local_rank(request: Request) -> bool:
    """Return whether we set LOCAL_RANK=0 for a node's only process, which may spawn the ranks."""
    is_alone_on_its_node = (
        request.plan.launch.devices == 1 and request.plan.starts is not Starts.TORCHRUN
    )
    is_given = "LOCAL_RANK" in request.ranks_environ or request.arguments.pasted
    return is_alone_on_its_node and not is_given


def _gpus_before_masking(request: Request) -> str:
    """Describe the GPU variables as the user had them, if a list after the script changed them.

    A script that takes `--devices 2,3` itself counts among all GPUs, so the probe restores them.
    The result is `NAME=VALUE` or, for an unset variable, `NAME`, with `|` between them.
    """
    devices = request.settings.devices
    if not (request.command.devices_words and devices and devices.picks):
        return ""
    environ = request.ranks_environ
    names = visible_gpus.choose(request.gpus, request.machine.gpu_variable, environ)
    items = (f"{name}={environ[name]}" if name in environ else name for name in names)
    return "|".join(items).replace(" ", "")


def _may_link_by_store(request: Request) -> bool:
    """It may have peers, and neither our own srun nor the user has given them a token."""
    has_a_token = request.plan.started_by is StartedBy.OUR_SRUN or request.environ.get(TOKEN)
    return not has_a_token and (
        request.plan.starts.leaves_ranks_to_another or request.plan.supervisors > 1
    )


SRUN_FAILED = 118  # the exit code that we ask srun to give for a fault of its own
_GPUS_PER_TASK = "SLURM_(GPUS_PER_TASK|TRES_PER_TASK|GPU_BIND|TRES_BIND)"
_PER_TASK = "SLURM_(NPROCS|NTASKS(_PER_(NODE|GPU|SOCKET|CORE))?)|(SLURM|SRUN)_CPUS_PER_TASK"


def unbinds_gpus(request: Request) -> bool:
    """--gpus-per-task hides a node's other GPUs, and set_device(LOCAL_RANK) then fails."""
    site = request.site
    words = " ".join(request.settings.srun_args)
    bindings = (request.environ.get(name, "") for name in ("SLURM_GPU_BIND", "SLURM_TRES_BIND"))
    # Slurm itself sets per_task there, for any job with --gpus-per-task.
    has_chosen = any(each and "per_task" not in each for each in bindings)
    has_chosen |= "--gpu-bind" in words or "--tres-bind" in words
    shares_a_node = site.gpus_per_task == 1 and max(site.tasks_per_node) > 1
    return shares_a_node and not has_chosen and not request.plan.one_task_per_node


def srun(request: Request) -> tuple[list[str], dict[str, str]]:
    environ, settings, site, plan = request.environ, request.settings, request.site, request.plan
    # A shell that is itself a step, or that submitted this job, has left its CPU mask behind.
    is_stale = site.overlap or "mask_cpu" in environ.get("SLURM_CPU_BIND", "")
    env = without(environ, "SLURM_CPU_BIND.*") if is_stale else dict(environ)
    nodes = plan.launch.nodes
    argv = ["srun", f"--nodes={nodes}", f"--ntasks={plan.supervisors}"]
    cpus = number(environ, "SRUN_CPUS_PER_TASK") or number(environ, "SLURM_CPUS_PER_TASK")
    uneven = sum(site.gpus_per_node[:nodes])
    gpus_by_node = f"--gpus={uneven}" if uneven else f"--gpus-per-node={site.gpus}"
    if (
        plan.one_task_per_node
    ):  # One task starts a node's ranks, and gets all that theirs would have had.
        cpus *= min(site.tasks_per_node)
        argv.append("--ntasks-per-node=1")
        argv += [] if "SLURM_CPU_BIND" in env else ["--cpu-bind=none"]
        if site.gpus_per_task or "SLURM_NTASKS_PER_GPU" in env:
            argv.append(gpus_by_node)
        env = without(env, f"{_PER_TASK}|{_GPUS_PER_TASK}")
        if plan.ranks_per_node:
            env[slurm.SHAPE] = ",".join(map(str, plan.ranks_per_node))
        if not settings.devices and not request.runs_launcher_on_each_node:
            env["SAFELAUNCH_DEVICES"] = "auto" if plan.ranks_per_node else str(plan.launch.devices)
    elif unbinds_gpus(request):
        # With --gpu-bind=none, Slurm 22.05 would unset CUDA_VISIBLE_DEVICES, and show others' GPUs.
        argv.append(gpus_by_node)
        env = without(env, _GPUS_PER_TASK)
    has_spares = nodes < number(env, "SLURM_JOB_NUM_NODES")
    if "SLURM_GPUS" in env and has_spares and gpus_by_node not in argv:
        argv.append(f"--gpus={uneven or site.gpus * nodes}")  # The step would ask for the job's.
    argv += [f"--cpus-per-task={cpus}"] if cpus else []  # Slurm 22.05 and 23.02 do not inherit it.
    argv += ["--overlap"] if site.overlap else []
    # We end the step ourselves, once the verdict is in; and never queue for it in silence.
    argv += [
        "--export=ALL",
        "--kill-on-bad-exit=0",
        "--wait=0",
        f"--immediate={timings.SRUN_QUEUES:.0f}",
    ]
    argv += [f"--nodelist={','.join(plan.hosts)}"] if plan.hosts else []
    env.update(request.own_variables, SLURM_EXIT_ERROR=str(SRUN_FAILED))
    return [*argv, *settings.srun_args, *request.own_command], env


def resume_args(request: Request, run: Run) -> tuple[str, ...]:
    """Return --resume-args if this is a restart or a requeued job, and else nothing."""
    is_resuming = run.attempt or number(request.environ, "SLURM_RESTART_COUNT")
    return request.settings.resume_args if is_resuming else ()


def torchrun(request: Request, run: Run) -> list[str]:
    endpoint = run.endpoint
    folder = run.folder
    settings, plan, elastic = request.settings, request.plan, request.is_elastic
    options = [f"--nproc_per_node={plan.launch.devices}"]
    if settings.nodes:
        least, most = settings.nodes
        options.append(f"--nnodes={least}:{most}" if elastic else f"--nnodes={most}")
    elif "PET_NNODES" not in request.environ:
        options.append(f"--nnodes={plan.launch.nodes}")
    has_backend = bool(request.torchrun_value("rdzv_backend"))
    host = bracketed(endpoint.address)
    port = endpoint.port
    if not request.torchrun_value("rdzv_endpoint"):
        static = [f"--master_addr={host}", f"--master_port={port}"]
        options += [f"--rdzv_endpoint={host}:{port}"] if elastic or has_backend else static
    if elastic and not has_backend:
        options.append("--rdzv_backend=c10d")
    if not elastic:
        options.append(f"--node_rank={plan.node}")
    if request.torchrun_restarts:
        options.append(f"--max_restarts={request.torchrun_restarts}")
    if settings.log_ranks and settings.no_probe and folder:
        options += ["--tee=3", f"--log_dir={folder}"]
    launcher = [
        request.command.python,
        "-m",
        "torch.distributed.run",
        *options,
        *request.arguments.torchrun,
    ]
    if request.torchrun_value("rdzv_endpoint") and port:  # The one that was given is taken.
        launcher.append(f"--rdzv_endpoint={host}:{port}")
    return [*launcher, "--no_python", "--", *request.command.argv, *resume_args(request, run)]
