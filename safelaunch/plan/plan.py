"""Who starts how many ranks."""

from typing import NamedTuple

from ..base.errors import Refusal
from ..base.words import count
from ..config.cli import Arguments
from ..config.command import Command
from ..config.settings import Settings
from ..model import Launch
from ..sites import slurm
from ..sites.gpus import HIP
from ..sites.machine import Machine
from ..sites.site import ALLOCATION, MACHINE, NODE, TASK, Environ, Site

ALONE = "one process"  # with no rank variables, as under python
RANKS = "ranks"
SRUN = "srun"
TORCHRUN = "torchrun"


class Plan(NamedTuple):
    via: str
    reason: str  # where the number of ranks came from
    launch: Launch = Launch()
    processes: int = 1  # that this supervisor starts
    first_rank: int = 0
    first_local_rank: int = 0
    node: int = 0
    supervisor: int = 0  # this one's place among the job's
    supervisors: int = 1
    regrouped: bool = False  # Slurm's tasks are not the ranks: each task starts its node's
    notes: tuple[str, ...] = ()
    attempt: int = 0
    restarts: int = 0  # the most that this supervisor may make

    @property
    def again(self) -> "Plan":
        return self._replace(attempt=self.attempt + 1)

    @property
    def has_agent(self) -> bool:
        """Our own torchrun stands between us and the ranks."""
        return self.via == TORCHRUN

    @property
    def is_local(self) -> bool:
        """This supervisor's ranks run on its own host, which under srun they need not."""
        return self.via != SRUN


def decide(
    settings: Settings, arguments: Arguments, command: Command, site: Site, machine: Machine
) -> Plan:
    wants_torchrun = settings.via == "torchrun" or bool(arguments.torchrun)
    if settings.via == "srun" and site.name != slurm.NAME:
        raise Refusal("--via srun needs a Slurm job; run this line under sbatch or salloc")
    if command.is_launcher:
        return _launcher(settings, command)
    if site.kind == TASK:
        plan = _wrapped(settings, site, machine)
    elif site.name == slurm.NAME and (settings.via != "torchrun" or site.nodes > 1):
        plan = _allocation(settings, site, machine)
    elif site.kind == ALLOCATION and site.nodes > 1 and not settings.nodes:
        raise Refusal(
            f"this {site.name} job has {site.nodes} nodes, and safelaunch cannot start its tasks. "
            f"Run one copy on each node:\n  {site.launch_with} safelaunch --devices auto "
            f"{' '.join(command.typed)}\nor use this node alone with --via local."
        )
    elif wants_torchrun or site.kind == NODE or (settings.nodes and settings.nodes.most > 1):
        return _torchrun(settings, arguments, site, machine)
    else:
        return _one_machine(settings, arguments.pasted, machine)
    if wants_torchrun:
        note = f"torchrun and its options are not used: {site.name} starts the ranks"
        return plan._replace(notes=(*plan.notes, note))
    return plan


def _devices(settings: Settings, gpus: int) -> tuple[int, str]:
    assert settings.devices
    origin = settings.given["devices"].origin
    if settings.devices.number:
        return settings.devices.number, f"from {origin}"
    return gpus or 1, f"from {origin} auto, with {count(gpus, 'GPU')}"


def _launcher(settings: Settings, command: Command) -> Plan:
    notes = [f"--devices is ignored: {command.name} starts the ranks"] if settings.devices else []
    return Plan(ALONE, f"{command.name} starts the ranks", notes=tuple(notes))


def _one_machine(settings: Settings, pasted: bool, machine: Machine) -> Plan:
    if settings.node_rank:
        raise Refusal(f"--node-rank {settings.node_rank} needs --nodes above it")
    if not settings.devices and not pasted:
        return Plan(ALONE, "no --devices")
    ranks, reason = (1, "as under torchrun")
    if settings.devices:
        ranks, reason = _devices(settings, len(machine.gpus))
    return Plan(RANKS, reason, Launch(ranks, ranks, 1, ours=True), processes=ranks)


def _torchrun(settings: Settings, arguments: Arguments, site: Site, machine: Machine) -> Plan:
    nodes = settings.nodes.most if settings.nodes else site.nodes
    node = site.node if settings.node_rank is None else settings.node_rank
    if node >= nodes:
        raise Refusal(f"--node-rank {node} must be below --nodes {nodes}; nodes count from 0")
    if settings.devices:
        devices, reason = _devices(settings, len(machine.gpus))
    elif site.kind == MACHINE:
        devices, reason = 1, "one on each node; see --devices"
    else:
        devices, reason = site.local_tasks or len(machine.gpus) or 1, f"from {site.name}"
    launch = Launch(devices * nodes, devices, nodes, ours=True)
    return Plan(TORCHRUN, reason, launch, first_rank=devices * node, node=node)


def _wrapped(settings: Settings, site: Site, machine: Machine) -> Plan:
    in_slurm, reason, notes = site.name == slurm.NAME, f"from {site.name}", []
    if site.tasks == 1 and not settings.devices and not site.owns_rendezvous:
        return Plan(ALONE, f"one task, {reason}", Launch(slurm=in_slurm, gpus=site.gpus))
    nodes = 0 if site.guessed_nodes and site.nodes > 1 else site.nodes
    launch = Launch(site.tasks, site.local_tasks, nodes, slurm=in_slurm, gpus=site.gpus)
    plan = Plan(RANKS, reason, launch, supervisor=site.task, supervisors=site.tasks)
    if settings.devices and site.tasks == site.nodes:
        devices, reason = _devices(settings, site.gpus or len(machine.gpus))
        launch = launch._replace(world=site.tasks * devices, devices=devices, nodes=site.nodes)
        plan = plan._replace(launch=launch._replace(ours=devices > 1), regrouped=devices > 1)
        first = site.task * devices
        return plan._replace(reason=reason, processes=devices, first_rank=first, node=site.task)
    if settings.devices and settings.devices.number not in (None, site.local_tasks):
        started = count(site.local_tasks, "rank")
        notes.append(f"--devices is ignored: {site.name} has started {started} on this node")
    if in_slurm and 0 < site.gpus < site.local_tasks:
        shared = f"{site.local_tasks} tasks share {count(site.gpus, 'GPU')} on this node"
        header = f"#SBATCH --ntasks-per-node={site.gpus}"
        notes.append(f"{shared}, and NCCL needs one for each rank. Use:\n  {header}")
    plan = plan._replace(first_rank=site.task, first_local_rank=site.local_task, node=site.node)
    return plan._replace(notes=tuple(notes))


def _allocation(settings: Settings, site: Site, machine: Machine) -> Plan:
    nodes = min(settings.nodes.most, site.nodes) if settings.nodes else site.nodes
    if settings.nodes and settings.nodes.least > site.nodes:
        fix = f"Ask for them:\n  #SBATCH --nodes={settings.nodes.least}"
        raise Refusal(f"--nodes {settings.nodes.least} is more than this job's {site.nodes}. {fix}")
    tasks, notes = site.tasks_per_node[:nodes], []
    ranks, reason = tasks, "from Slurm's tasks"
    if settings.devices:
        devices, reason = _devices(settings, site.gpus)
        ranks = (devices,) * nodes
    elif 0 < site.gpus < max(tasks):
        ranks, reason = (site.gpus,) * nodes, "from Slurm's GPUs"
        gpus = count(site.gpus, "GPU")
        why = "a rank needs a GPU of its own. For loader workers, ask for --cpus-per-task instead."
        notes.append(f"{max(tasks)} tasks per node were cut to the {gpus}: {why}")
    lone = ranks == tasks == (1,) and not settings.devices
    if max(ranks) < site.gpus:
        unless = ", unless the script starts its own ranks" if lone else ""
        unused = f"{site.gpus - max(ranks)} of the {site.gpus} GPUs on each node are unused{unless}"
        fix = f"--devices {site.gpus}, or #SBATCH --ntasks-per-node={site.gpus}"
        notes.append(f"{unused}. To use them: {fix}")
    world = 0 if lone else sum(ranks)
    launch = Launch(world, ranks[0], nodes, ours=True, slurm=True, gpus=site.gpus)
    regrouped = ranks != tasks
    plan = Plan(SRUN, reason, launch, supervisors=nodes if regrouped else sum(tasks))
    plan = plan._replace(regrouped=regrouped, notes=tuple(notes))
    if machine.srun:
        return plan
    if sum(tasks) > 1:
        raise Refusal(
            f"this job has {count(sum(tasks), 'task')}, and srun is not on PATH to start them. Add "
            "Slurm's bin folder to PATH (with --export=NONE, in the script), or ask for one task:"
            f"\n  #SBATCH --nodes=1 --ntasks=1\nand use --devices {ranks[0]}."
        )
    return plan._replace(via=ALONE if lone else RANKS, processes=ranks[0])


def check_gpus(
    settings: Settings, plan: Plan, site: Site, machine: Machine, environ: Environ
) -> None:
    """Refuse more ranks than GPUs, where this supervisor is the one that multiplies them."""
    if not settings.devices or not plan.launch.ours:
        return
    needed = max([plan.launch.devices, *(pick + 1 for pick in settings.devices.picks)])
    if site.name == slurm.NAME and 0 < site.gpus < needed:
        problem = f"--devices needs {needed} GPUs on each node, and the job has {site.gpus}"
        raise Refusal(f"{problem}. Lower it, or ask for them:\n  #SBATCH --gres=gpu:{needed}")
    # Many a CPU has an AMD GPU built in, which must not keep a job from running on that CPU.
    may_be_built_in = machine.gpus == ("0",) and machine.gpu_variable == HIP and HIP not in environ
    is_excused = may_be_built_in and not settings.devices.picks
    if plan.via != SRUN and 0 < len(machine.gpus) < needed and not is_excused:
        problem = f"--devices needs {needed} GPUs, and {machine.host} shows {len(machine.gpus)}"
        fix = f"lower it, or widen {machine.gpu_variable} (set it empty to run on CPUs)"
        raise Refusal(problem, fix=fix)


def announce(plan: Plan, site: Site) -> str:
    launch = plan.launch
    if not launch.world:
        return f"starting 1 process ({plan.reason})"
    nodes = f" on {launch.nodes} nodes" if launch.nodes > 1 else ""
    under = f" under {plan.via}" if plan.via in (SRUN, TORCHRUN) else ""
    verb = "supervising" if site.kind == TASK and not launch.ours else "starting"
    return f"{verb} {count(launch.world, 'rank')}{nodes}{under} ({plan.reason})"
