"""Decides how many ranks the job has and who starts them: safelaunch, srun or torchrun.

A supervisor is one safelaunch process that watches ranks. A job may have several, such as one in
each Slurm task, and each makes its own `Plan`. `resolve.py` calls `decide`, a pure function of
the settings, the site and the machine.
"""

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
    """What this supervisor starts, and its place in the job."""

    starts: Starts
    reason: str  # where the number of ranks came from, for the line that announces the launch
    launch: Launch = Launch()  # the shape of the whole job
    started_by: StartedBy = StartedBy.USER
    processes: int = 1  # how many this supervisor starts
    first_rank: int = 0  # the global rank of the first of those
    first_local_rank: int = 0
    node: int = 0  # this node's index
    supervisor: int = 0  # this supervisor's index among the job's
    supervisors: int = 1
    one_task_per_node: bool = False  # The tasks are not the ranks: each starts its node's ranks.
    ranks_per_node: tuple[int, ...] = ()  # empty unless those tasks start different numbers
    hosts: tuple[str, ...] = ()  # for srun to use; empty until a faulty host has been left out
    notes: tuple[str, ...] = ()  # messages to print at launch
    queued_for: float = 0  # seconds for which srun has tried in vain to start its step
    attempt: int = 0  # how many times the ranks have been restarted
    restarts: int = 0  # the most restarts that this supervisor may make
    restarts_only_stalls: bool = False  # torchrun has already made the restarts after a crash.

    @property
    def again(self) -> "Plan":
        """The plan for the next attempt, that is, for the next start of the ranks."""
        return self._replace(attempt=self.attempt + 1, queued_for=0)

    def with_notes(self, *notes: str) -> "Plan":
        """Return the plan with more messages to print at launch."""
        return self._replace(notes=(*self.notes, *notes))


def decide(
    settings: Settings, arguments: Arguments, command: Command, site: Site, machine: Machine
) -> Plan:
    """Return this supervisor's plan. Raise `Refusal` if the job cannot work as it was asked for."""
    wants_torchrun = settings.via == "torchrun" or bool(arguments.torchrun)
    has_several_nodes = bool(settings.nodes and settings.nodes.most > 1)
    if settings.via == "srun" and site.name != slurm.NAME:
        raise Refusal("--via srun needs a Slurm job; run this command under sbatch or salloc")
    if command.is_launcher:
        return _plan_users_launcher(settings, command, site, machine)
    if site.kind == TASK:
        _check_task(settings, command, site)
        plan = _plan_task(settings, site, machine)
    elif site.name == slurm.NAME and (settings.via != "torchrun" or site.nodes > 1):
        plan = _plan_slurm_allocation(settings, site, machine)
    elif site.kind == ALLOCATION and site.nodes > 1 and not settings.nodes:
        raise Refusal(
            f"this {site.name} job has {site.nodes} nodes, and safelaunch cannot start processes "
            f"on the others. Start safelaunch once on each node:\n  {site.launch_with} safelaunch "
            f"--devices auto {' '.join(command.typed)}\nor use this node alone with --via local."
        )
    elif wants_torchrun or arguments.pasted or site.kind == NODE or has_several_nodes:
        return _plan_torchrun(settings, site, machine)
    else:
        return _plan_one_machine(settings, site, machine)
    if wants_torchrun:
        plan = plan.with_notes(
            f"torchrun and its options are not used: {site.name} starts the ranks"
        )
    if settings.node_rank is not None and (site.nodes > 1 or settings.node_rank):
        plan = plan.with_notes(f"--node-rank is not used: {site.name} numbers the nodes")
    return plan


def _ranks_from_devices(settings: Settings, gpus: int) -> tuple[int, str]:
    """Return the ranks per node that --devices asks for, and the `Plan.reason` that says so."""
    assert settings.devices
    origin = settings.given["devices"].origin
    if settings.devices.number:
        return settings.devices.number, f"from {origin}"
    return gpus or 1, f"from {origin} auto, with {count(gpus, 'GPU')}"


def _plan_users_launcher(
    settings: Settings, command: Command, site: Site, machine: Machine
) -> Plan:
    """Plan a command that is itself a launcher, as in `safelaunch torchrun train.py`.

    It runs once, just as it was typed. But if it asks for several nodes of a Slurm job, we run it
    on each of them through srun.
    """
    plan = Plan(Starts.USERS_LAUNCHER, f"{command.name} starts the ranks")
    if settings.devices:
        plan = plan.with_notes(f"--devices is ignored: {command.name} starts the ranks")
    line = line_of(command) if site.kind == ALLOCATION else None
    if not line:
        return plan
    nodes_option = line.names.nodes
    least, _, most = line.value(nodes_option).partition(":")
    if not least.isdecimal() or not (most or least).isdecimal():
        return plan.with_notes(*_unused_nodes(1, site, f"give {command.name} {nodes_option}"))
    nodes = min(int(most or least), site.nodes)
    plan = plan.with_notes(*_unused_nodes(nodes, site, f"raise {nodes_option}"))
    # With a node number above 0, or more nodes than this Slurm job has, the launcher is one part of
    # a job whose other parts the user starts elsewhere.
    is_whole_job = line.value(line.names.node) in ("", "0") and int(least) <= site.nodes
    if nodes < 2 or not is_whole_job or site.name != slurm.NAME:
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


def place_launcher_on_node(plan: Plan, site: Site) -> Plan:
    """Add this node's place to the plan, where our srun runs the user's launcher on each node.

    Each Slurm task is then one node, so the task's number becomes the launcher's node number.
    """
    return plan._replace(
        launch=Launch(nodes=site.nodes),
        node=site.task,
        supervisor=site.task,
        supervisors=site.tasks,
        first_rank=site.task,
    )


def _unused_nodes(used: int, site: Site, fix: str) -> list[str]:
    """Return a warning if the job holds more nodes than it uses, and else an empty list."""
    if used >= site.nodes:
        return []
    return [
        f"warning: only {used} of this job's {site.nodes} nodes {'is' if used == 1 else 'are'} "
        f"used. To use them all, {fix}"
    ]


def _check_task(settings: Settings, command: Command, site: Site) -> None:
    """Refuse to run as a launcher's task if we cannot do as asked, or might join the wrong job."""
    if not site.tasks:
        raise Refusal(
            f"{site.name} is set, so a launcher started safelaunch, but the number of ranks is "
            "unknown",
            fix="export WORLD_SIZE. Unless the launcher is Cray PALS, also export RANK, "
            "LOCAL_RANK, MASTER_ADDR and MASTER_PORT. To run this process alone, use --via local",
        )
    if site.tasks > 1 and not site.job:
        raise Refusal(
            f"{site.name} gives this job no unique id, so its ranks could mix with another job's",
            fix="give --master-addr, and a --master-port that no other job uses",
        )
    wanted = settings.nodes
    if wanted and not wanted.least <= site.nodes <= wanted.most:
        origin = settings.given["nodes"].origin
        raise Refusal(
            f"{origin} asks for {count(wanted.most, 'node')}, but {site.name} has started "
            f"{count(site.tasks, 'task')} on {count(site.nodes, 'node')}. To run those tasks as "
            f"one job, remove {origin}:\n  safelaunch {' '.join(command.typed)}\nTo place the "
            "nodes yourself, start safelaunch once on each, with its own --node-rank and the same "
            "--master-addr."
        )


def _plan_one_machine(settings: Settings, site: Site, machine: Machine) -> Plan:
    """Plan a job on this machine alone: the ranks that --devices asks for, or one process."""
    if settings.node_rank:
        raise Refusal(
            f"--node-rank {settings.node_rank} needs --nodes {settings.node_rank + 1} or more"
        )
    if not settings.devices:
        note = (
            f"this host has {site.gpus} GPUs, but only one process is started; for a rank on each "
            "GPU, add --devices auto"
        )
        return Plan(Starts.ONE_PROCESS, "no --devices", notes=(note,) if site.gpus > 1 else ())
    ranks, reason = _ranks_from_devices(settings, len(machine.gpus))
    launch = Launch(world=ranks, devices=ranks, nodes=1, ours=True)
    return Plan(Starts.RANKS, reason, launch, processes=ranks)


def _plan_torchrun(settings: Settings, site: Site, machine: Machine) -> Plan:
    """Plan a job in which we run torchrun, and it starts this node's ranks."""
    nodes = settings.nodes.most if settings.nodes else site.nodes
    node = site.node if settings.node_rank is None else settings.node_rank
    if node >= nodes:
        raise Refusal(f"--node-rank {node} must be below --nodes {nodes}; nodes count from 0")
    if settings.devices:
        devices, reason = _ranks_from_devices(settings, len(machine.gpus))
        # Without GPUs, torchrun's `--nproc-per-node auto` means a rank for each CPU.
        is_torchruns_auto = not settings.devices.number and "nproc" in reason
        if is_torchruns_auto and not machine.gpus:
            devices, reason = machine.cpus, f"{reason}, so one for each CPU"
    elif site.kind == MACHINE:
        devices, reason = 1, "one on each node; see --devices"
    else:
        devices = site.local_tasks or len(machine.gpus) or 1
        reason = f"from {site.name}"
    launch = Launch(world=devices * nodes, devices=devices, nodes=nodes, ours=True)
    return Plan(Starts.TORCHRUN, reason, launch, first_rank=devices * node, node=node)


def _plan_task(settings: Settings, site: Site, machine: Machine) -> Plan:
    """Plan for a supervisor that is one task of a launcher, such as srun, mpirun or torchrun.

    Each task normally starts one rank. With --devices and one task on each node, each starts all
    of its node's ranks.
    """
    in_slurm = site.name == slurm.NAME
    reason = f"from {site.name}"
    if site.tasks == 1 and not settings.devices and not site.owns_rendezvous:
        return Plan(
            Starts.ONE_PROCESS, f"one task, {reason}", Launch(slurm=in_slurm, gpus=site.gpus)
        )
    launch = Launch(
        world=site.tasks,
        devices=site.local_tasks,
        nodes=0 if site.guessed_nodes and site.nodes > 1 else site.nodes,
        slurm=in_slurm,
        gpus=site.gpus,
    )
    plan = Plan(Starts.RANKS, reason, launch, supervisor=site.task, supervisors=site.tasks)
    if settings.devices and site.tasks == site.nodes:
        return _with_all_ranks_of_node(plan, settings, site, machine)
    notes = []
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


def _with_all_ranks_of_node(plan: Plan, settings: Settings, site: Site, machine: Machine) -> Plan:
    """Change the plan of a node's only task, so that it starts the ranks of --devices."""
    assert settings.devices
    devices, reason = _ranks_from_devices(settings, site.gpus or len(machine.gpus))
    ranks_per_node = (devices,) * site.tasks
    if not settings.devices.number and site.ranks_per_node:  # `auto`, on nodes that differ
        ranks_per_node = site.ranks_per_node
    ranks_here = ranks_per_node[site.task]
    multiplies_tasks = max(ranks_per_node) > 1
    launch = plan.launch._replace(
        world=sum(ranks_per_node), devices=ranks_here, nodes=site.nodes, ours=multiplies_tasks
    )
    return plan._replace(
        launch=launch,
        one_task_per_node=multiplies_tasks,
        reason=reason,
        processes=ranks_here,
        first_rank=sum(ranks_per_node[: site.task]),
        node=site.task,
    )


def _plan_slurm_allocation(settings: Settings, site: Site, machine: Machine) -> Plan:
    """Plan for a batch script or an salloc shell, where we run srun to start the job's tasks."""
    nodes, notes = _nodes_to_use(settings, site)
    tasks = site.tasks_per_node[:nodes]
    gpus = site.gpus_per_node[:nodes] or (site.gpus,) * nodes
    ranks = tasks  # Like `tasks` and `gpus`, this has a number for each node.
    reason = "from Slurm's tasks"
    if settings.devices:
        devices, reason = _ranks_from_devices(settings, site.gpus)
        ranks = (devices,) * nodes
        if site.gpus_per_node and not settings.devices.number:
            ranks = gpus
            reason = "one for each of Slurm's GPUs"
    elif any(0 < node_gpus < node_tasks for node_gpus, node_tasks in zip(gpus, tasks)):
        ranks = gpus
        reason = "from Slurm's GPUs"
        notes.append(
            f"the job has {sum(tasks)} tasks and {count(sum(gpus), 'GPU')}. Each rank needs a GPU, "
            "so one rank starts for each GPU. If the extra tasks were meant for DataLoader "
            "workers, ask for --cpus-per-task instead."
        )
    # A single task gets no rank variables, as under python, so that it may start its own ranks.
    is_one_process = tasks == (1,) and ranks == (1,) and not settings.devices
    if sum(ranks) < sum(gpus):
        unless = ", unless the script starts its own ranks" if is_one_process else ""
        notes.append(
            f"{sum(gpus) - sum(ranks)} of the {sum(gpus)} GPUs are unused{unless}. "
            "To use them: --devices auto"
        )
    launch = Launch(
        world=0 if is_one_process else sum(ranks),
        devices=ranks[0],
        nodes=nodes,
        ours=True,
        slurm=True,
        gpus=site.gpus,
    )
    one_task_per_node = ranks != tasks
    plan = Plan(
        Starts.SRUN,
        reason,
        launch,
        supervisors=nodes if one_task_per_node else sum(tasks),
        one_task_per_node=one_task_per_node,
        ranks_per_node=ranks if one_task_per_node and len(set(ranks)) > 1 else (),
        notes=tuple(notes),
    )
    if machine.srun:
        return plan
    if sum(tasks) > 1:
        raise Refusal(
            f"this job has {count(sum(tasks), 'task')}, and srun is not on PATH to start them. Add "
            "Slurm's bin folder to PATH (with --export=NONE, in the script), or ask for one task:"
            f"\n  #SBATCH --nodes=1 --ntasks=1\nand use --devices {ranks[0]}."
        )
    starts = Starts.ONE_PROCESS if is_one_process else Starts.RANKS
    return plan._replace(starts=starts, processes=ranks[0])


def _nodes_to_use(settings: Settings, site: Site) -> tuple[int, list[str]]:
    """Return how many of a Slurm job's nodes get ranks, and the notes that explain that."""
    wanted = settings.nodes
    if wanted and wanted.least > site.nodes:
        raise Refusal(
            f"--nodes {wanted.least} is more than this job's {count(site.nodes, 'node')}. "
            f"Ask Slurm for more:\n  #SBATCH --nodes={wanted.least}"
        )
    nodes = min(wanted.most, site.nodes) if wanted else site.nodes
    notes = _unused_nodes(nodes, site, "remove --nodes")
    if notes and settings.restarts:
        notes = [f"keeping {count(site.nodes - nodes, 'spare node')}, to replace any that fails"]
    if wanted and wanted.least < wanted.most:
        notes.append(f"a Slurm step cannot grow or shrink, so it runs on {count(nodes, 'node')}")
    return nodes, notes


def check_gpus(
    settings: Settings, plan: Plan, site: Site, machine: Machine, environ: Environ
) -> None:
    """Refuse a --devices that needs more GPUs than a node has, if that option sets the ranks."""
    # `ours` means that safelaunch, and not another launcher, chose the number of ranks.
    if not settings.devices or not plan.launch.ours:
        return
    needed = max([plan.launch.devices, *(pick + 1 for pick in settings.devices.picks)])
    differs_by_node = not settings.devices.number and (site.gpus_per_node or site.ranks_per_node)
    if site.name == slurm.NAME and 0 < site.gpus < needed and not differs_by_node:
        raise Refusal(
            f"--devices needs {needed} GPUs on each node, and the job has {site.gpus}. "
            f"Lower --devices, or ask Slurm for more:\n  #SBATCH --gres=gpu:{needed}"
        )
    # Many CPUs have an AMD GPU built in, which must not keep several ranks from running on the CPU.
    may_be_built_in = machine.gpus == ("0",) and machine.gpu_variable == HIP and HIP not in environ
    may_be_cpu_job = may_be_built_in and not settings.devices.picks
    if plan.starts is not Starts.SRUN and 0 < len(machine.gpus) < needed and not may_be_cpu_job:
        raise Refusal(
            f"--devices needs {needed} GPUs, and {machine.host} shows {len(machine.gpus)}",
            fix=f"lower --devices, or list more GPUs in {machine.gpu_variable}. To run on CPUs, "
            "set that variable to an empty string",
        )
