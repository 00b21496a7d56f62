"""Turns the parsed command line and the environment into a `Request`, or refuses the job.

`run/job.py` and `doctor` call `resolve_request`. This is the only file in `plan/` that touches the
system: it has the settings files read, the machine surveyed and the scheduler queried.

A supervisor is one safelaunch process that watches ranks. "Our srun" is an srun that safelaunch
runs itself, to start another supervisor in each Slurm task.
"""

from collections.abc import Sequence

from .. import sites
from ..base import redact, wire
from ..base.addresses import clean
from ..base.errors import Refusal
from ..base.iterables import without
from ..base.launch import StartedBy, Starts
from ..base.types import Environ
from ..base.wire import Malformed
from ..config.cli import AFTER_SCRIPT, Arguments, misplaced_options, value_of_flag
from ..config.command import Command, resolve
from ..config.launchers import line_of
from ..config.settings import Given, Settings, files_in_parents, load, misspelt_variables
from ..sites import slurm
from ..sites.machine import survey
from ..sites.site import ALLOCATION, MACHINE, TASK, Site
from .plan import Plan, check_gpus, decide, place_launcher_on_node
from .request import LEADER_VARIABLE, Request

# In a job of several nodes, these variables supply an option that was not given. The last one wins.
_FALLBACK_VARIABLES = {
    "node-rank": ("JOB_COMPLETION_INDEX", "NODE_RANK", "PET_NODE_RANK"),
    "devices": ("PET_NPROC_PER_NODE",),
    "master-addr": ("PET_MASTER_ADDR",),
    "master-port": ("PET_MASTER_PORT",),
}


def resolve_request(argv: Sequence[str], arguments: Arguments, environ: Environ) -> Request:
    """Return the request for a launch. Raise `Refusal` if the job cannot work as asked."""
    settings = _load_settings_and_learn_secrets(arguments, environ)
    notes = [*misspelt_variables(environ), *files_in_parents(), *misplaced_options(argv, arguments)]
    machine = survey({**environ, **settings.env})
    if LEADER_VARIABLE in environ and not _is_under_our_srun(environ):
        environ = without(environ, LEADER_VARIABLE)
        notes.append(f"{LEADER_VARIABLE} is ignored: only safelaunch's own srun sets it")
    site = corrected_by_options(sites.detect(environ, machine), settings, environ)
    if settings.via == "local" and arguments.torchrun:
        environ = without(environ, "PET_.*")  # With these, torchrun would wait for other nodes.

    # The command and the GPUs may be wrong on this node alone. If one of several supervisors exited
    # at once, the others would wait for it. So it keeps the refusal until it has connected to them.
    defers_refusal = site.kind == TASK and site.tasks > 1
    fault = None
    try:
        python = settings.python or (environ.get("PYTHON_EXEC") if arguments.pasted else None)
        command = resolve(arguments, python, settings.env.get("PATH") or None)
    except Refusal as refusal:
        if not defers_refusal:
            raise
        command = Command((), devices_words=tuple(arguments.devices_after_script()))
        fault = refusal
    if not command.is_launcher:
        notes += arguments.notes_on_devices()
    if indirect := _indirect_values(settings, command, site, environ):
        settings = load([*arguments.flags, *indirect], environ, arguments.script)
    unplanned = Request(tuple(argv), environ, arguments, settings, machine, site, command)
    request = planned_for_site(unplanned, site)
    _check_master(request)
    _check_options_against_plan(request)
    try:
        check_gpus(settings, request.plan, site, machine, request.ranks_environ)
    except Refusal as refusal:
        if not defers_refusal:
            raise
        fault = refusal
    return request._replace(plan=request.plan.with_notes(*notes), fault=fault)


def _load_settings_and_learn_secrets(arguments: Arguments, environ: Environ) -> Settings:
    """Return the settings, and register any secrets with `redact`, so that no output shows them."""
    redact.learn([*environ.items(), *redact.given_in(arguments.target)])
    settings = load(arguments.flags, environ, arguments.script)
    redact.learn([*settings.env.items(), *redact.given_in(settings.resume_args)])
    redact.learn(("notify", recipient) for recipient in settings.notify if "://" in recipient)
    return settings


def planned_for_site(request: Request, site: Site) -> Request:
    """Return the request with this site, and with a new plan for it."""
    plan = decide(request.settings, request.arguments, request.command, site, request.machine)
    plan = plan.with_notes(*site.notes)._replace(started_by=_who_started_us(request.environ, site))
    if plan.started_by is StartedBy.OUR_SRUN and request.command.is_launcher:
        plan = place_launcher_on_node(plan, site)
    request = request._replace(site=site, plan=plan)
    return request._replace(plan=_with_restarts(request))


def _who_started_us(environ: Environ, site: Site) -> StartedBy:
    if LEADER_VARIABLE in environ:
        return StartedBy.OUR_SRUN
    return StartedBy.OTHER_LAUNCHER if site.kind == TASK else StartedBy.USER


def _with_restarts(request: Request) -> Plan:
    """Return the plan with the number of restarts that this supervisor may make itself."""
    plan, settings, site = request.plan, request.settings, request.site
    if plan.started_by is StartedBy.USER:
        if plan.starts is Starts.TORCHRUN and request.is_elastic:
            return plan  # An elastic torchrun makes the restarts.
        only_stalls = bool(request.torchrun_restarts)
        return plan._replace(restarts=settings.restarts, restarts_only_stalls=only_stalls)
    if plan.started_by is StartedBy.OUR_SRUN:
        return plan  # The safelaunch that ran our srun makes the restarts.
    if not settings.restarts:
        return plan
    if plan.supervisors == 1 and not site.owns_rendezvous:
        return plan._replace(restarts=settings.restarts)
    if site.name == slurm.NAME:
        return plan.with_notes(
            "--restarts is ignored: it does not work under `srun safelaunch`. Remove `srun`; "
            "safelaunch runs it for you"
        )
    return plan.with_notes(
        f"--restarts is ignored: another launcher ({site.name}) started safelaunch. To get "
        "restarts, run safelaunch directly, and let it start the ranks"
    )


def _is_under_our_srun(environ: Environ) -> bool:
    """Return whether LEADER_VARIABLE is well formed, and comes with all that our srun sets."""
    needed = ("SLURM_STEP_ID", "SAFELAUNCH_RUN_ID", "SAFELAUNCH_RESTART_COUNT")
    try:
        return type(wire.parse(environ[LEADER_VARIABLE])) is list and all(map(environ.get, needed))
    except Malformed:
        return False


def corrected_by_options(site: Site, settings: Settings, environ: Environ) -> Site:
    """Return the detected site, corrected by the user's options.

    `--via local` discards the scheduler. --nodes and the master's address and port fill in what
    another launcher has not said about its job.
    """
    if settings.via == "local" and not site.owns_rendezvous:
        unused = f"warning: --via local uses only 1 of this job's {site.nodes} nodes"
        return Site(notes=(unused,) if site.kind == ALLOCATION and site.nodes > 1 else ())
    if site.kind != TASK or LEADER_VARIABLE in environ:
        return site
    nodes = settings.nodes.most if settings.nodes else 0
    if nodes > 1 and site.tasks == 1:  # Each node was launched separately, as for torchrun.
        return Site()
    if nodes and site.guessed_local_tasks and site.tasks % nodes == 0:
        per_node = site.tasks // nodes
        site = site._replace(
            nodes=nodes,
            local_tasks=per_node,
            node=site.task // per_node,
            guessed_nodes=False,
            guessed_local_tasks=False,
        )
    address = settings.master_addr or environ.get("MASTER_ADDR")
    port = settings.master_port or environ.get("MASTER_PORT")
    if not site.job and address and port:  # No two running jobs can share a master's port.
        site = site._replace(job=f"{site.name} at {address}:{port}")
    return site


def _indirect_values(
    settings: Settings, command: Command, site: Site, environ: Environ
) -> list[Given]:
    """Return values for our options that were not given as our own flags, variables or files.

    They come from variables meant for torchrun, from the command line of the user's launcher, and
    from a `--devices` after the script.
    """
    found = []
    if site.kind == MACHINE and settings.nodes and settings.nodes.most > 1:
        for option in _FALLBACK_VARIABLES.keys() - settings.given.keys():
            for variable in _FALLBACK_VARIABLES[option]:
                if text := environ.get(variable):
                    # torchrun's `gpu` is our `auto`.
                    found.append(Given(option, text.replace("gpu", "auto"), variable))
    is_under_our_srun = site.name == slurm.NAME and LEADER_VARIABLE in environ
    line = line_of(command) if is_under_our_srun else None
    if line:
        for option, flag in (("master-addr", line.names.address), ("master-port", line.names.port)):
            if text := line.value(flag):
                found.append(Given(option, text, flag))
    if command.devices_words:
        found.append(Given("devices", value_of_flag(command.devices_words), AFTER_SCRIPT))
    return found


def _check_master(request: Request) -> None:
    """Refuse a torchrun job of several nodes if nothing says where its master is."""
    addresses = (
        request.settings.master_addr or "",
        request.site.master_addr,
        request.variable("MASTER_ADDR"),
    )
    has_host = any(host for host, _ in map(clean, addresses))
    has_master = has_host or request.torchrun_value("rdzv_endpoint")
    nodes = request.plan.launch.nodes
    if request.plan.starts is Starts.TORCHRUN and nodes > 1 and not has_master:
        which = "the name or address of the node that has --node-rank 0, the same on every node"
        raise Refusal(f"a job of {nodes} nodes needs --master-addr: {which}")


def _check_options_against_plan(request: Request) -> None:
    """Refuse a --resume-args or a --show-ranks that cannot work with this plan."""
    settings, plan = request.settings, request.plan
    if settings.resume_args and plan.starts is Starts.TORCHRUN and request.is_elastic:
        raise Refusal(
            "--resume-args does not work with a range of nodes, where torchrun makes the restarts",
            fix="give --nodes a fixed number; or leave --resume-args out, and let the script "
            "resume whenever it has a checkpoint",
        )
    world = plan.launch.world
    if settings.show_ranks and world > 0 and min(settings.show_ranks) >= world:
        raise Refusal(f"--show-ranks names none of the job's ranks, which are 0 to {world - 1}")
