"""Builds the environment of each process that we start, and the commands for srun and torchrun.

`starters/` calls these functions, and then starts the processes. A supervisor is one safelaunch
process that watches ranks. "Our srun" is an srun that safelaunch runs itself, to start another
supervisor in each Slurm task; the one that runs it is the leader, which decides for the job. The
probe is the code inside each rank that answers the supervisor. It is loaded through PYTHONPATH.
"""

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

SOCKET_PREFIX = "safelaunch-job-"  # of the Unix socket on which a supervisor listens
PROBE = "SAFELAUNCH_PROBE"  # the probe's settings, as NAME=VALUE words
PROBE_PID = "SAFELAUNCH_PROBE_PID"  # the process that we started, in which the probe starts at once
TOKEN = "SAFELAUNCH_TOKEN"  # a secret by which a job's supervisors authenticate each other
# The advice for supervisors that could not connect to each other.
HOW_TO_LINK = (
    "set SAFELAUNCH_TOKEN to the same secret on all nodes, or give them a shared home folder, and "
    "make sure that they can connect to each other"
)
SRUN_FAILED = 118  # the exit code that we ask srun to give for a fault of its own

# Patterns for variables. The first are set for the supervisors under our srun, not for their ranks.
_FOR_OUR_SRUN = "SAFELAUNCH_(LEADER|DEVICES|SHAPE|NOTIFY|ENV)|SLURM_EXIT_ERROR"
_RANK_VARIABLES = "(LOCAL_)?(RANK|WORLD_SIZE)|GROUP_RANK|TORCHELASTIC_.*"
_GPUS_PER_TASK = "SLURM_(GPUS_PER_TASK|TRES_PER_TASK|GPU_BIND|TRES_BIND)"
_TASKS_AND_CPUS = "SLURM_(NPROCS|NTASKS(_PER_(NODE|GPU|SOCKET|CORE))?)|(SLURM|SRUN)_CPUS_PER_TASK"

_DEBUG = {"NCCL_DEBUG": "INFO", "TORCH_DISTRIBUTED_DEBUG": "INFO", "TORCH_CPP_LOG_LEVEL": "INFO"}
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy")
_MOST_NO_PROXY_HOSTS = 256  # More might not fit in the 128 KiB that one variable may have.


class Note(NamedTuple):
    """A message to print at launch."""

    text: str
    # The variable whose change the message reports, if any. If --env sets that variable, the
    # change has no effect, and the message is not printed.
    variable: str = ""


class Endpoint(NamedTuple):
    """The address and port of the ranks' rendezvous. An empty field leaves its variable alone."""

    address: str = ""  # for MASTER_ADDR
    port: int = 0  # for MASTER_PORT
    interface: str = ""  # for GLOO_SOCKET_IFNAME
    notes: tuple[Note, ...] = ()


class Run(NamedTuple):
    """The values that are known only just before the ranks start. --dry-run shows the defaults."""

    id: str = "(chosen at launch)"  # for SAFELAUNCH_RUN_ID
    agreed_id: str = ""  # the leader's run id; empty if it has not sent one
    attempt: int = 0  # how many times the ranks have been restarted
    socket: str = "(chosen at launch)"  # the name of the socket that the probes connect to
    endpoint: Endpoint = Endpoint()
    env_fixes: Mapping[str, str] = {}  # variables that the preflight found this host to need
    invitation: str = ""  # how the supervisors under our srun can connect to the leader
    folder: str = ""  # for the report and the logs
    started: float = 0.0  # when safelaunch started, as a Unix time
    supervisor: int = 0  # this supervisor's pid


class Invocation(NamedTuple):
    """A command to start, once for each environment in `envs`."""

    argv: list[str]
    envs: list[dict[str, str]]
    notes: Sequence[Note] = ()


def build(request: Request, run: Run) -> tuple[list[dict[str, str]], list[Note]]:
    """Return the environment of each process that we start, and notes on what we changed."""
    settings, command, site, plan = request.settings, request.command, request.site, request.plan
    env = {**request.environ, **run.env_fixes}
    notes = list[Note]()
    if plan.started_by is StartedBy.OUR_SRUN:
        env = without(env, _FOR_OUR_SRUN)
    if not site.owns_rendezvous and not command.is_launcher:
        _drop_inherited_rank_variables(env, plan, notes)
    if "SLURM_NTASKS" in env and (plan.starts is Starts.TORCHRUN or settings.via == "local"):
        del env["SLURM_NTASKS"]  # With it, Lightning would wait for Slurm's tasks.
    env.update(SAFELAUNCH_RUN_ID=run.id, SAFELAUNCH_RESTART_COUNT=str(run.attempt))
    if settings.no_probe:  # Otherwise the probe makes output line-buffered, to keep lines whole.
        env.setdefault("PYTHONUNBUFFERED", "1")
    _set_endpoint(env, run.endpoint)
    _exempt_hosts_from_proxy(env, site, notes)
    _set_gpus_and_threads(env, request, notes)
    if site.name == "SageMaker" and (interface := env.get("SM_NETWORK_INTERFACE_NAME")):
        env.setdefault("NCCL_SOCKET_IFNAME", interface)  # AWS's own launcher does the same.
    if settings.debug:
        env.update(_DEBUG)
    if plan.starts.leaves_ranks_to_another:
        envs = [env]
    else:
        envs = [_rank_environment(env, site, plan, run, index) for index in range(plan.processes)]
    for process_env in envs:
        process_env.update(settings.env)
        _add_probe(process_env, request, run)
    return envs, notes


def _drop_inherited_rank_variables(env: dict[str, str], plan: Plan, notes: list[Note]) -> None:
    """Remove RANK and similar variables that are left over from some other launch."""
    leftovers = [name for name in env if re.fullmatch(_RANK_VARIABLES, name)]
    runs_as_typed = plan.starts.is_the_users_command
    # If both of these are set, the user probably meant them, for example to number a shard.
    if "RANK" in env and "WORLD_SIZE" in env:
        if runs_as_typed:
            return
        if plan.launch.ours and plan.starts is not Starts.TORCHRUN:
            replaced = f"RANK={env['RANK']} and WORLD_SIZE={env['WORLD_SIZE']} are replaced"
            notes.append(Note(f"{replaced}, since safelaunch numbers these ranks"))
    if runs_as_typed and "NODE_RANK" in env and "WORLD_SIZE" in leftovers:
        leftovers.remove("WORLD_SIZE")  # Lightning needs both when it is started on each node.
    if runs_as_typed and leftovers:
        names = ", ".join(sorted(leftovers))
        why = "no launcher has started other ranks. To keep a variable, pass it with --env"
        notes.append(Note(f"dropped {names} from the environment: {why}"))
    for name in leftovers:
        del env[name]


def _set_endpoint(env: dict[str, str], endpoint: Endpoint) -> None:
    """Set the variables for those fields of the endpoint that are not empty."""
    if endpoint.address:
        env["MASTER_ADDR"] = endpoint.address
    if endpoint.port:
        env["MASTER_PORT"] = str(endpoint.port)
    if endpoint.interface:
        env["GLOO_SOCKET_IFNAME"] = endpoint.interface


def _exempt_hosts_from_proxy(env: dict[str, str], site: Site, notes: list[Note]) -> None:
    """Add the job's own hosts to no_proxy, if a proxy is set."""
    if not any(env.get(name) or env.get(name.upper()) for name in _PROXIES):
        return
    entries = f"{env.get('no_proxy', '')},{env.get('NO_PROXY', '')}".split(",")
    exempt = dict.fromkeys(entry.strip() for entry in entries if entry.strip())
    job_hosts = ["localhost", "127.0.0.1", "::1", env.get("MASTER_ADDR", "")]
    job_hosts += site.hosts[:_MOST_NO_PROXY_HOSTS]
    missing = [host for host in dict.fromkeys(job_hosts) if host and host not in exempt]
    if missing and "*" not in exempt:
        env["no_proxy"] = env["NO_PROXY"] = ",".join([*exempt, *missing])
        notes.append(Note("added the job's own hosts to no_proxy"))


def _set_gpus_and_threads(env: dict[str, str], request: Request, notes: list[Note]) -> None:
    """Show only the GPUs that --devices lists, and divide the node's CPUs among its ranks."""
    settings, machine, plan = request.settings, request.machine, request.plan
    if settings.devices and settings.devices.picks and plan.launch.ours:
        variable = machine.gpu_variable
        env.update(visible_gpus.choose(request.gpus, variable, env))
        notes.append(Note(f"{variable}={env[variable]}, from --devices", variable))
    ranks_on_node = plan.launch.devices
    if ranks_on_node > 1:
        our_ranks = ranks_on_node if plan.starts is Starts.TORCHRUN else plan.processes
        cpus_per_rank = min(machine.cpus // our_ranks, machine.all_cpus // ranks_on_node)
        # torchrun gives each rank one thread, and a script written for it may rely on that: with
        # more OpenMP threads, a fork can hang.
        threads = 1 if request.arguments.pasted else max(1, cpus_per_rank)
        env.setdefault("OMP_NUM_THREADS", str(threads))


def _rank_environment(env: Environ, site: Site, plan: Plan, run: Run, index: int) -> dict[str, str]:
    """Return `env` with the variables that torchrun would set, for this supervisor's nth rank."""
    launch = plan.launch
    rank = plan.first_rank + index
    local_rank = plan.first_local_rank + index
    overrides: Json = {"NODE_RANK": plan.node}
    # If torchrun started us, its values are right already, unless we start several ranks for it.
    if site.name != "torchrun" or plan.one_task_per_node:
        overrides.update(
            RANK=rank,
            ROLE_RANK=rank,
            LOCAL_RANK=local_rank,
            GROUP_RANK=plan.node,
            WORLD_SIZE=launch.world,
            ROLE_WORLD_SIZE=launch.world,
            LOCAL_WORLD_SIZE=launch.devices,
            GROUP_WORLD_SIZE=launch.nodes or site.nodes,
        )
    if site.guessed_local_tasks:  # The layout of the nodes is a guess, so it is not passed on.
        overrides = {name: overrides[name] for name in ("ROLE_RANK", "ROLE_WORLD_SIZE")}
    # torchrun's default is 1. torch prefers the new name, so a value that the user has set under
    # the old name must be copied, or our default would override it.
    error_handling = env.get("NCCL_ASYNC_ERROR_HANDLING", "1")
    defaults = {"ROLE_NAME": "default", "TORCH_NCCL_ASYNC_ERROR_HANDLING": error_handling}
    if site.name == slurm.NAME:
        overrides.update(
            SLURM_PROCID=rank,
            SLURM_LOCALID=local_rank,
            SLURM_NTASKS=launch.world,
            SLURM_NTASKS_PER_NODE=launch.devices,  # Without it, Lightning refuses to start.
        )
    # Lightning requeues a job only if it detects Slurm, which it does not if TORCHELASTIC_* is set.
    # In a job with one of these two names it ignores Slurm anyway.
    if site.name != slurm.NAME or env.get("SLURM_JOB_NAME") in ("bash", "interactive"):
        defaults.update(
            TORCHELASTIC_RUN_ID=run.id,
            TORCHELASTIC_USE_AGENT_STORE="False",
            # torch puts this count into the keys of its store, but each attempt has a new store.
            TORCHELASTIC_RESTART_COUNT="0",
            TORCHELASTIC_MAX_RESTARTS="0",
        )
    return {**defaults, **env, **{name: str(value) for name, value in overrides.items()}}


def _add_probe(env: dict[str, str], request: Request, run: Run) -> None:
    """Set the variables that load and configure the probe, or their substitutes for --no-probe."""
    if request.settings.no_probe:
        for key, value in _trainer_shape(request).items():
            env.setdefault(f"PL_TRAINER_{key.upper()}", str(value))
        # Our own torchrun still gets the probe, which then keeps itself out of the ranks.
        if request.plan.starts is not Starts.TORCHRUN:
            env.pop(PROBE, None)
            return
    config = _probe_config(request, run)
    env[PROBE] = " ".join(f"{name}={value}" for name, value in config.items() if value)
    folders = env["PYTHONPATH"].split(os.pathsep) if env.get("PYTHONPATH") else []
    others = [folder for folder in folders if folder != BOOT_FOLDER]
    env["PYTHONPATH"] = os.pathsep.join([BOOT_FOLDER, *others])


def _trainer_shape(request: Request) -> dict[str, int]:
    """Return the `devices` and `num_nodes` for a Lightning Trainer, or {} if they are unknown."""
    launch = request.plan.launch
    if not launch.world or request.site.guessed_local_tasks:
        return {}
    return {"devices": launch.devices, "num_nodes": launch.nodes or launch.world // launch.devices}


def _probe_config(request: Request, run: Run) -> Json:
    """Return the probe's settings, which `probe/start.py` reads. A false value means "not set"."""
    settings, plan, launch = request.settings, request.plan, request.plan.launch
    submit_command = ""
    if not launch.world:  # Only a single process is expected to submit jobs.
        submit_command = os.fsencode("\0".join(request.command_for_submitted_jobs)).hex()
    config: Json = {
        "socket": run.socket,
        **_trainer_shape(request),
        # Under torchrun, fewer nodes than we planned may have joined.
        "elastic": plan.starts is Starts.TORCHRUN,
        # With --no-probe, the probe runs only in torchrun's own process, the agent.
        "agent": settings.no_probe,
        # The job is a single Slurm task, which may start its own ranks.
        "slurm_lone": launch.slurm and not launch.world,
        # If threads are scarce, only ranks and this pid's children get the probe's thread.
        "only_below": run.supervisor if request.machine.has_few_threads else 0,
        # The job's start time, if checkpoints are to be tracked. A dry run has none, and shows 1.
        "saves": (run.started or 1) if settings.restarts else 0,
        "weight_checks": int(not settings.no_weight_checks),
        "secret": _needs_secret_from_store(request),
        "submit": submit_command,
        # A `--devices` after the script, to be hidden from a parser that has no such option.
        "flag": "|".join(request.command.devices_words),
        "unmasked": _gpus_before_masking(request),
        "made_up_local_rank": int(_makes_up_local_rank(request)),
        # The process that we start is a launcher, so its children may be ranks.
        "launcher": int(plan.starts.is_any_launcher),
    }
    if plan.starts.leaves_ranks_to_another and (settings.log_ranks or settings.show_ranks):
        # These ranks keep their output streams, and all others redirect theirs to the supervisor.
        # The final comma makes an empty list count as set.
        keeps = () if settings.log_ranks else settings.show_ranks or ()
        config["keeps"] = ",".join(map(str, keeps)) + ","
    return config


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


def _needs_secret_from_store(request: Request) -> bool:
    """Return whether the job's supervisors have to share a secret through torch's store.

    They do if there may be several, and neither our srun nor the user has given them a token.
    """
    plan = request.plan
    has_a_token = plan.started_by is StartedBy.OUR_SRUN or request.environ.get(TOKEN)
    may_have_peers = plan.starts.leaves_ranks_to_another or plan.supervisors > 1
    return may_have_peers and not has_a_token


def unbinds_gpus(request: Request) -> bool:
    """Return whether our srun must undo --gpus-per-task=1, so that each task sees all node GPUs.

    That option hides the node's other GPUs from a task, and set_device(LOCAL_RANK) then fails. A
    binding that the user has chosen explicitly is left alone.
    """
    site = request.site
    srun_args = " ".join(request.settings.srun_args)
    bindings = (request.environ.get(name, "") for name in ("SLURM_GPU_BIND", "SLURM_TRES_BIND"))
    # Slurm itself sets per_task in these variables, for any job that has --gpus-per-task.
    bound_by_variable = any(binding and "per_task" not in binding for binding in bindings)
    user_has_bound = bound_by_variable or "--gpu-bind" in srun_args or "--tres-bind" in srun_args
    hides_gpus = site.gpus_per_task == 1 and max(site.tasks_per_node) > 1
    return hides_gpus and not user_has_bound and not request.plan.one_task_per_node


def srun(request: Request) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment for an srun that runs safelaunch in each task."""
    environ, settings, site, plan = request.environ, request.settings, request.site, request.plan
    # We may have inherited the CPU mask of another step: this shell, or one that submitted the job.
    has_stale_mask = site.overlap or "mask_cpu" in environ.get("SLURM_CPU_BIND", "")
    env = without(environ, "SLURM_CPU_BIND.*") if has_stale_mask else dict(environ)
    nodes = plan.launch.nodes
    argv = ["srun", f"--nodes={nodes}", f"--ntasks={plan.supervisors}"]
    cpus = number(environ, "SRUN_CPUS_PER_TASK") or number(environ, "SLURM_CPUS_PER_TASK")
    uneven_total = sum(site.gpus_per_node[:nodes])  # 0 if all nodes have the same number of GPUs
    all_gpus = f"--gpus={uneven_total}" if uneven_total else f"--gpus-per-node={site.gpus}"
    if plan.one_task_per_node:
        # One task starts all of a node's ranks, so it needs the CPUs and GPUs of all its tasks.
        cpus *= min(site.tasks_per_node)
        argv.append("--ntasks-per-node=1")
        if "SLURM_CPU_BIND" not in env:
            argv.append("--cpu-bind=none")
        if site.gpus_per_task or "SLURM_NTASKS_PER_GPU" in env:
            argv.append(all_gpus)
        env = without(env, f"{_TASKS_AND_CPUS}|{_GPUS_PER_TASK}")
        if plan.ranks_per_node:
            env[slurm.SHAPE] = ",".join(map(str, plan.ranks_per_node))
        if not settings.devices and not request.runs_launcher_on_each_node:
            env["SAFELAUNCH_DEVICES"] = "auto" if plan.ranks_per_node else str(plan.launch.devices)
    elif unbinds_gpus(request):
        # --gpu-bind=none is not used: Slurm 22.05 would then unset CUDA_VISIBLE_DEVICES, and so
        # show the GPUs of other jobs.
        argv.append(all_gpus)
        env = without(env, _GPUS_PER_TASK)
    has_spares = nodes < number(env, "SLURM_JOB_NUM_NODES")
    if "SLURM_GPUS" in env and has_spares and all_gpus not in argv:
        # The step would otherwise ask for all of the job's GPUs, including the spare nodes'.
        argv.append(f"--gpus={uneven_total or site.gpus * nodes}")
    if cpus:  # In Slurm 22.05 and 23.02, a step does not inherit this from its job.
        argv.append(f"--cpus-per-task={cpus}")
    if site.overlap:
        argv.append("--overlap")
    argv.append("--export=ALL")
    # srun must not end the step when a task exits. We end it ourselves, once we know the cause.
    argv += ["--kill-on-bad-exit=0", "--wait=0"]
    # Without a limit, srun would wait silently for resources that another step holds.
    argv.append(f"--immediate={timings.SRUN_QUEUES:.0f}")
    if plan.hosts:
        argv.append(f"--nodelist={','.join(plan.hosts)}")
    env.update(request.own_variables, SLURM_EXIT_ERROR=str(SRUN_FAILED))
    return [*argv, *settings.srun_args, *request.own_command], env


def resume_args(request: Request, run: Run) -> tuple[str, ...]:
    """Return --resume-args if this is a restart or a requeued job, and else nothing."""
    is_resuming = run.attempt or number(request.environ, "SLURM_RESTART_COUNT")
    return request.settings.resume_args if is_resuming else ()


def torchrun(request: Request, run: Run) -> list[str]:
    """Return the torchrun command that starts this node's ranks."""
    settings, plan, is_elastic = request.settings, request.plan, request.is_elastic
    options = [f"--nproc_per_node={plan.launch.devices}"]
    if settings.nodes:
        least, most = settings.nodes
        options.append(f"--nnodes={least}:{most}" if is_elastic else f"--nnodes={most}")
    elif "PET_NNODES" not in request.environ:
        options.append(f"--nnodes={plan.launch.nodes}")
    has_backend = bool(request.torchrun_value("rdzv_backend"))
    has_endpoint = bool(request.torchrun_value("rdzv_endpoint"))
    host, port = bracketed(run.endpoint.address), run.endpoint.port
    if not has_endpoint:
        if is_elastic or has_backend:
            options.append(f"--rdzv_endpoint={host}:{port}")
        else:
            options += [f"--master_addr={host}", f"--master_port={port}"]
    if is_elastic and not has_backend:
        options.append("--rdzv_backend=c10d")
    if not is_elastic:
        options.append(f"--node_rank={plan.node}")
    if request.torchrun_restarts:
        options.append(f"--max_restarts={request.torchrun_restarts}")
    if settings.log_ranks and settings.no_probe and run.folder:
        options += ["--tee=3", f"--log_dir={run.folder}"]
    options += request.arguments.torchrun
    if has_endpoint and port:  # The user's port is taken, so a later option overrides theirs.
        options.append(f"--rdzv_endpoint={host}:{port}")
    launcher = [request.command.python, "-m", "torch.distributed.run", *options]
    return [*launcher, "--no_python", "--", *request.command.argv, *resume_args(request, run)]
