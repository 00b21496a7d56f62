"""Who starts how many ranks."""

from typing import NamedTuple

from ..base.errors import Refusal
from ..base.launch import Launch, StartedBy, Starts
from ..base.types import Environ
from ..base.words import count
from ..config.cli import Arguments
from ..config.command import Command
from ..config.launchers import line_of
from ..config.settings import Settings
from ..sites import slurm
from ..sites.machine import Machine
from ..sites.site import ALLOCATION, MACHINE, NODE, TASK, Site
from ..sites.visible_gpus import HIP


class Plan(NamedTuple):
    starts: Starts
    reason: str  # where the number of ranks came from
    launch: Launch = Launch()
    started_by: StartedBy = StartedBy.USER
    processes: int = 1  # that this supervisor starts
    first_rank: int = 0
    first_local_rank: int = 0
    node: int = 0
    supervisor: int = 0  # this one's place among the job's
    supervisors: int = 1
    one_task_per_node: bool = False  # Slurm's tasks are not the ranks: each task starts its node's
    ranks_per_node: tuple[int, ...] = ()  # only where those tasks start different numbers
    hosts: tuple[str, ...] = ()  # those for srun to use, once some have been left out
    notes: tuple[str, ...] = ()
    queued_for: float = 0  # seconds in which srun has tried in vain to start its step
    attempt: int = 0
    restarts: int = 0  # the most that this supervisor may make
    restarts_only_stalls: bool = False  # torchrun has already made the restarts after a crash.

    @property
    def again(self) -> "Plan":
        return self._replace(attempt=self.attempt + 1, queued_for=0)

    def noting(self, *notes: str) -> "Plan":
        return self._replace(notes=(*self.notes, *notes))


def decide(
    settings: Settings, arguments: Arguments, command: Command, site: Site, machine: Machine
) -> Plan:
    wants_torchrun = settings.via == "torchrun" or bool(arguments.torchrun)
    has_several_nodes = bool(settings.nodes and settings.nodes.most > 1)
    if settings.via == "srun" and site.name != slurm.NAME:
        raise Refusal("--via srun needs a Slurm job; run this line under sbatch or salloc")
    if command.is_launcher:
        return _launcher(settings, command, site, machine)
    if site.kind == TASK:
        _check_copy(settings, command, site)
        plan = _wrapped(settings, site, machine)
    elif site.name == slurm.NAME and (settings.via != "torchrun" or site.nodes > 1):
        plan = _allocation(settings, site, machine)
    elif site.kind == ALLOCATION and site.nodes > 1 and not settings.nodes:
        raise Refusal(
            f"this {site.name} job has {site.nodes} nodes, and safelaunch cannot start its tasks. "
            f"Run one copy on each node:\n  {site.launch_with} safelaunch --devices auto "
            f"{' '.join(command.typed)}\nor use this node alone with --via local."
        )
    elif wants_torchrun or arguments.pasted or site.kind == NODE or has_several_nodes:
        return _torchrun(settings, arguments, site, machine)
    else:
        return _one_machine(settings, site, machine)
    if wants_torchrun:
        plan = plan.noting(f"torchrun and its options are not used: {site.name} starts the ranks")
    if settings.node_rank is not None and (site.nodes > 1 or settings.node_rank):
        plan = plan.noting(f"--node-rank is not used: {site.name} numbers the nodes")
    return plan


def _devices(settings: Settings, gpus: int) -> tuple[int, str]:
    assert settings.devices
    origin = settings.given["devices"].origin
    if settings.devices.number:
        return settings.devices.number, f"from {origin}"
    return gpus or 1, f"from {origin} auto, with {count(gpus, 'GPU')}"


def _launcher(settings: Settings, command: Command, site: Site, machine: Machine) -> Plan:
    plan = Plan(Starts.USERS_LAUNCHER, f"{command.name} starts the ranks")
    if settings.devices:
        plan = plan.noting(f"--devices is ignored: {command.name} starts the ranks")
    if site.kind != ALLOCATION or not (line := line_of(command)):
        return plan
    least, _, most = line.value(line.names.nodes).partition(":")
    if not least.isdecimal() or not (most or least).isdecimal():
        return plan.noting(*_unused(1, site, f"give {command.name} {line.names.nodes}"))
    nodes = min(int(most or least), site.nodes)
    plan = plan.noting(*_unused(nodes, site, f"raise {line.names.nodes}"))
    # With a later node's number, or more nodes than this job has, it joins a job from outside.
    is_whole = line.value(line.names.node) in ("", "0") and int(least) <= site.nodes
    if nodes < 2 or not is_whole or site.name != slurm.NAME:
        return plan
    if not machine.srun:
        raise Refusal(
            f"{command.name} needs {nodes} nodes, and srun is not on PATH",
            fix="add Slurm's bin folder to PATH",
        )
    return plan._replace(
        starts=Starts.SRUN,
        launch=Launch(nodes=nodes),
        supervisors=nodes,
        one_task_per_node=True,
    )


def as_a_placed_launcher(plan: Plan, site: Site) -> Plan:
    """For the copies under the srun of such a plan."""
    return plan._replace(
        launch=Launch(nodes=site.nodes),
        node=site.task,
        supervisor=site.task,
        supervisors=site.tasks,
        first_rank=site.task,
    )


def _unused(nodes: int, site: Site, fix: str) -> list[str]:
    if nodes >= site.nodes:
        return []
    return [
        f"warning: only {nodes} of this job's {site.nodes} nodes {'is' if nodes == 1 else 'are'} "
        f"used. To use them all, {fix}"
    ]


def _check_copy(settings: Settings, command: Command, site: Site) -> None:
    """Refuse where this copy could not do as it was told, or could end up in another job."""
    if not site.tasks:
        raise Refusal(
            f"{site.name} shows that a launcher has started this copy, but not how many more",
            fix="export WORLD_SIZE, and with other launchers than PALS also RANK, LOCAL_RANK, "
            "MASTER_ADDR and MASTER_PORT; or run alone by --via local",
        )
    if site.tasks > 1 and not site.job:
        raise Refusal(
            f"{site.name} does not tell this launch from others, so their ranks could mix",
            fix="give --master-addr, and a --master-port that is this job's alone",
        )
    wanted = settings.nodes
    if wanted and not wanted.least <= site.nodes <= wanted.most:
        script = " ".join(command.typed)
        given = settings.given["nodes"]
        raise Refusal(
            f"{given.origin} asks for {count(wanted.most, 'node')}, but {site.name} has started "
            f"{site.tasks} copies on {count(site.nodes, 'node')}. For one job of those copies, "
            f"leave it out:\n  safelaunch {script}\nTo place the nodes yourself, start a single "
            "copy on each, with its own --node-rank and the same --master-addr."
        )


def _one_machine(settings: Settings, site: Site, machine: Machine) -> Plan:
    if settings.node_rank:
        raise Refusal(f"--node-rank {settings.node_rank} needs --nodes above it")
    if not settings.devices:
        note = (
            f"one process starts on this host's {site.gpus} GPUs; for a rank on each, add "
            "--devices auto"
        )
        return Plan(Starts.ONE_PROCESS, "no --devices", notes=(note,) if site.gpus > 1 else ())
    ranks, reason = _devices(settings, len(machine.gpus))
    return Plan(Starts.RANKS, reason, Launch(ranks, ranks, 1, ours=True), processes=ranks)


def _torchrun(settings: Settings, arguments: Arguments, site: Site, machine: Machine) -> Plan:
    nodes = settings.nodes.most if settings.nodes else site.nodes
    node = site.node if settings.node_rank is None else settings.node_rank
    if node >= nodes:
        raise Refusal(f"--node-rank {node} must be below --nodes {nodes}; nodes count from 0")
    if settings.devices:
        devices, reason = _devices(settings, len(machine.gpus))
        is_torchruns_auto = not settings.devices.number and "nproc" in reason
        if is_torchruns_auto and not machine.gpus:
            devices, reason = machine.cpus, f"{reason}, so one for each CPU"
    elif site.kind == MACHINE:
        devices, reason = 1, "one on each node; see --devices"
    else:
        devices = site.local_tasks or len(machine.gpus) or 1
        reason = f"from {site.name}"
    launch = Launch(devices * nodes, devices, nodes, ours=True)
    return Plan(Starts.TORCHRUN, reason, launch, first_rank=devices * node, node=node)


def _wrapped(settings: Settings, site: Site, machine: Machine) -> Plan:
    in_slurm, reason, notes = site.name == slurm.NAME, f"from {site.name}", []
    if site.tasks == 1 and not settings.devices and not site.owns_rendezvous:
        return Plan(
            Starts.ONE_PROCESS, f"one task, {reason}", Launch(slurm=in_slurm, gpus=site.gpus)
        )
    nodes = 0 if site.guessed_nodes and site.nodes > 1 else site.nodes
    launch = Launch(site.tasks, site.local_tasks, nodes, slurm=in_slurm, gpus=site.gpus)
    plan = Plan(Starts.RANKS, reason, launch, supervisor=site.task, supervisors=site.tasks)
    if settings.devices and site.tasks == site.nodes:
        devices, reason = _devices(settings, site.gpus or len(machine.gpus))
        each = (not settings.devices.number and site.ranks_per_node) or (devices,) * site.tasks
        devices, first, is_ours = each[site.task], sum(each[: site.task]), max(each) > 1
        launch = launch._replace(world=sum(each), devices=devices, nodes=site.nodes, ours=is_ours)
        return plan._replace(
            launch=launch,
            one_task_per_node=is_ours,
            reason=reason,
            processes=devices,
            first_rank=first,
            node=site.task,
        )
    if settings.devices and settings.devices.number not in (None, site.local_tasks):
        started = count(site.local_tasks, "rank")
        notes.append(f"--devices is ignored: {site.name} has started {started} on this node")
    if in_slurm and 0 < site.gpus < site.local_tasks and not site.gpus_per_task:
        notes.append(
            f"{site.local_tasks} tasks share {count(site.gpus, 'GPU')} on this node, and NCCL "
            f"needs one for each rank. Use:\n  #SBATCH --ntasks-per-node={site.gpus}"
        )
    return plan._replace(
        first_rank=site.task, first_local_rank=site.local_task, node=site.node, notes=tuple(notes)
    )


def _allocation(settings: Settings, site: Site, machine: Machine) -> Plan:
    nodes = min(settings.nodes.most, site.nodes) if settings.nodes else site.nodes
    if settings.nodes and settings.nodes.least > site.nodes:
        raise Refusal(
            f"--nodes {settings.nodes.least} is more than this job's {site.nodes}. "
            f"Ask for them:\n  #SBATCH --nodes={settings.nodes.least}"
        )
    tasks = site.tasks_per_node[:nodes]
    notes = _unused(nodes, site, "leave --nodes out")
    if notes and settings.restarts:
        notes = [f"keeping {count(site.nodes - nodes, 'spare node')}, to replace any that fails"]
    if settings.nodes and settings.nodes.least < settings.nodes.most:
        notes.append(f"a Slurm step cannot grow or shrink, so it runs on {count(nodes, 'node')}")
    gpus = site.gpus_per_node[:nodes] or (site.gpus,) * nodes
    ranks = tasks
    reason = "from Slurm's tasks"
    if settings.devices:
        devices, reason = _devices(settings, site.gpus)
        ranks = (devices,) * nodes
        if site.gpus_per_node and not settings.devices.number:
            ranks = gpus
            reason = "one for each of Slurm's GPUs"
    elif any(0 < has < needs for has, needs in zip(gpus, tasks)):
        ranks = gpus
        reason = "from Slurm's GPUs"
        notes.append(
            f"the job has {sum(tasks)} tasks and {count(sum(gpus), 'GPU')}, and each rank needs a "
            "GPU, so one rank starts for each. For loader workers, ask for --cpus-per-task instead."
        )
    lone = ranks == tasks == (1,) and not settings.devices
    if sum(ranks) < sum(gpus):
        unless = ", unless the script starts its own ranks" if lone else ""
        notes.append(
            f"{sum(gpus) - sum(ranks)} of the {sum(gpus)} GPUs are unused{unless}. "
            "To use them: --devices auto"
        )
    world = 0 if lone else sum(ranks)
    launch = Launch(world, ranks[0], nodes, ours=True, slurm=True, gpus=site.gpus)
    one_task_per_node = ranks != tasks
    plan = Plan(
        Starts.SRUN,
        reason,
        launch,
        supervisors=nodes if one_task_per_node else sum(tasks),
        one_task_per_node=one_task_per_node,
        notes=tuple(notes),
    )
    if one_task_per_node and len(set(ranks)) > 1:
        plan = plan._replace(ranks_per_node=ranks)
    if machine.srun:
        return plan
    if sum(tasks) > 1:
        raise Refusal(
            f"this job has {count(sum(tasks), 'task')}, and srun is not on PATH to start them. Add "
            "Slurm's bin folder to PATH (with --export=NONE, in the script), or ask for one task:"
            f"\n  #SBATCH --nodes=1 --ntasks=1\nand use --devices {ranks[0]}."
        )
    return plan._replace(starts=Starts.ONE_PROCESS if lone else Starts.RANKS, processes=ranks[0])


def check_gpus(
    settings: Settings, plan: Plan, site: Site, machine: Machine, environ: Environ
) -> None:
    """Refuse more ranks than GPUs, where this supervisor is the one that multiplies them."""
    if not settings.devices or not plan.launch.ours:
        return
    needed = max([plan.launch.devices, *(pick + 1 for pick in settings.devices.picks)])
    is_by_node = not settings.devices.number and (site.gpus_per_node or site.ranks_per_node)
    if site.name == slurm.NAME and 0 < site.gpus < needed and not is_by_node:
        raise Refusal(
            f"--devices needs {needed} GPUs on each node, and the job has {site.gpus}. "
            f"Lower it, or ask for them:\n  #SBATCH --gres=gpu:{needed}"
        )
    # Many a CPU has an AMD GPU built in, which must not keep a job from running on that CPU.
    may_be_built_in = machine.gpus == ("0",) and machine.gpu_variable == HIP and HIP not in environ
    is_excused = may_be_built_in and not settings.devices.picks
    if plan.starts is not Starts.SRUN and 0 < len(machine.gpus) < needed and not is_excused:
        raise Refusal(
            f"--devices needs {needed} GPUs, and {machine.host} shows {len(machine.gpus)}",
            fix=f"lower it, or widen {machine.gpu_variable} (set it empty to run on CPUs)",
        )
