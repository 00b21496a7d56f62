"""From the command line to a `Request`. Only this file of the folder asks the system anything."""

from collections.abc import Sequence

from .. import sites
from ..base import redact, wire
from ..base.addresses import clean
from ..base.errors import Refusal
from ..base.iterables import without
from ..base.launch import StartedBy, Starts
from ..base.types import Environ
from ..base.wire import Malformed
from ..config.cli import AFTER_SCRIPT, Arguments, misplaced_options
from ..config.command import Command, resolve
from ..config.launchers import line_of
from ..config.settings import Given, Settings, files_in_parents, load, misspelt_variables
from ..sites import slurm
from ..sites.machine import survey
from ..sites.site import ALLOCATION, MACHINE, TASK, Site
from .plan import Plan, as_a_placed_launcher, check_gpus, decide
from .request import LEADER_VARIABLE, Request

# What stands in for an option that a job of several hosts has left out, the weakest first.
_STAND_INS = {
    "node-rank": ("JOB_COMPLETION_INDEX", "NODE_RANK", "PET_NODE_RANK"),
    "devices": ("PET_NPROC_PER_NODE",),
    "master-addr": ("PET_MASTER_ADDR",),
    "master-port": ("PET_MASTER_PORT",),
}


def resolve_request(argv: Sequence[str], arguments: Arguments, environ: Environ) -> Request:
    redact.learn([*environ.items(), *redact.given_in(arguments.target)])
    settings = load(arguments.flags, environ, arguments.script)
    redact.learn([*settings.env.items(), *redact.given_in(settings.resume_args)])
    redact.learn(("notify", each) for each in settings.notify if "://" in each)
    notes = [*misspelt_variables(environ), *files_in_parents(), *misplaced_options(argv, arguments)]
    machine = survey({**environ, **settings.env})
    if LEADER_VARIABLE in environ and not _is_under_our_srun(environ):
        environ = without(environ, LEADER_VARIABLE)
        notes.append(f"{LEADER_VARIABLE} is ignored: only safelaunch's own srun sets it")
    site = as_the_user_means_it(sites.detect(environ, machine), settings, environ)
    if settings.via == "local" and arguments.torchrun:  # torchrun would wait for other nodes.
        environ = without(environ, "PET_.*")
    # One of several that refuses by itself would leave the others waiting, so it links first.
    has_peers = site.kind == TASK and site.tasks > 1
    fault = None
    try:
        python = settings.python or (environ.get("PYTHON_EXEC") if arguments.pasted else None)
        command = resolve(arguments, python, settings.env.get("PATH") or None)
    except Refusal as refusal:
        if not has_peers:
            raise
        command = Command((), devices_words=tuple(arguments.devices_after_script()))
        fault = refusal
    if not command.is_launcher:
        notes += arguments.notes_on_devices()
    if more := _said_elsewhere(settings, command, site, environ):
        settings = load([*arguments.flags, *more], environ, arguments.script)
    request = on_site(
        Request(tuple(argv), environ, arguments, settings, machine, site, command), site
    )
    _check_master(request)
    if settings.resume_args and request.plan.starts is Starts.TORCHRUN and request.is_elastic:
        raise Refusal(
            "--resume-args does not work with a range of nodes, where torchrun makes the restarts",
            fix="give one number of nodes, or let the script resume whenever it has a checkpoint",
        )
    if settings.show_ranks and 0 < (world := request.plan.launch.world) <= min(settings.show_ranks):
        raise Refusal(f"--show-ranks names none of the job's ranks, which are 0 to {world - 1}")
    try:
        check_gpus(settings, request.plan, site, machine, request.ranks_environ)
    except Refusal as refusal:
        if not has_peers:
            raise
        fault = refusal
    return request._replace(plan=request.plan.noting(*notes), fault=fault)


def on_site(request: Request, site: Site) -> Request:
    """The launch, planned for those nodes."""
    plan = decide(
        request.settings, request.arguments, request.command, site, request.machine
    ).noting(*site.notes)
    plan = plan._replace(started_by=_who_started_us(request.environ, site))
    if plan.started_by is StartedBy.OUR_SRUN and request.command.is_launcher:
        plan = as_a_placed_launcher(plan, site)
    request = request._replace(site=site, plan=plan)
    return request._replace(plan=_with_restarts(request))


def _who_started_us(environ: Environ, site: Site) -> StartedBy:
    if LEADER_VARIABLE in environ:
        return StartedBy.OUR_SRUN
    return StartedBy.OTHER_LAUNCHER if site.kind == TASK else StartedBy.USER


def _with_restarts(request: Request) -> Plan:
    """The plan, with the restarts that are this supervisor's to make."""
    plan, settings, site = request.plan, request.settings, request.site
    if plan.started_by is StartedBy.USER:  # An elastic torchrun makes them itself.
        if plan.starts is Starts.TORCHRUN and request.is_elastic:
            return plan
        only_stalls = bool(request.torchrun_restarts)
        return plan._replace(restarts=settings.restarts, restarts_only_stalls=only_stalls)
    if request.plan.started_by is StartedBy.OUR_SRUN or not settings.restarts:
        return plan  # The safelaunch that ran our srun makes them.
    if plan.supervisors == 1 and not site.owns_rendezvous:
        return plan._replace(restarts=settings.restarts)
    return plan.noting(
        "--restarts is ignored: another launcher started these copies; leave that one out"
    )


def _is_under_our_srun(environ: Environ) -> bool:
    needed = ("SLURM_STEP_ID", "SAFELAUNCH_RUN_ID", "SAFELAUNCH_RESTART_COUNT")
    try:
        return type(wire.parse(environ[LEADER_VARIABLE])) is list and all(map(environ.get, needed))
    except Malformed:
        return False


def as_the_user_means_it(site: Site, settings: Settings, environ: Environ) -> Site:
    """What the user has said of the job goes before what its launcher has not."""
    if settings.via == "local" and not site.owns_rendezvous:
        unused = f"warning: --via local uses only 1 of this job's {site.nodes} nodes"
        return Site(notes=(unused,) if site.kind == ALLOCATION and site.nodes > 1 else ())
    if site.kind != TASK or LEADER_VARIABLE in environ:
        return site
    nodes = settings.nodes.most if settings.nodes else 0
    if nodes > 1 and site.tasks == 1:  # Each node has a launch of its own, as under torchrun.
        return Site()
    if nodes and site.guessed_local_tasks and not site.tasks % nodes:
        each = site.tasks // nodes
        site = site._replace(
            nodes=nodes,
            local_tasks=each,
            node=site.task // each,
            guessed_nodes=False,
            guessed_local_tasks=False,
        )
    if not site.job and (port := settings.master_port or environ.get("MASTER_PORT")):
        address = settings.master_addr or environ.get("MASTER_ADDR")
        site = site._replace(job=f"{site.name} at {address}:{port}" if address else "")
    return site


def _said_elsewhere(
    settings: Settings, command: Command, site: Site, environ: Environ
) -> list[Given]:
    """Values that come after the script, on another launcher's line, or from torchrun's names."""
    found = []
    if site.kind == MACHINE and settings.nodes and settings.nodes.most > 1:
        for option in _STAND_INS.keys() - settings.given.keys():
            texts = ((name, environ.get(name, "")) for name in _STAND_INS[option])
            found += [Given(option, text.replace("gpu", "auto"), n) for n, text in texts if text]
    if site.name == slurm.NAME and LEADER_VARIABLE in environ and (line := line_of(command)):
        for option, name in (("master-addr", line.names.address), ("master-port", line.names.port)):
            found += [Given(option, line.value(name), name)] if line.value(name) else []
    if command.devices_words:
        number = "=".join(command.devices_words).partition("=")[2]
        found.append(Given("devices", number, AFTER_SCRIPT))
    return found


def _check_master(request: Request) -> None:
    told = (request.settings.master_addr, request.site.master_addr, request.variable("MASTER_ADDR"))
    is_placed = request.torchrun_value("rdzv_endpoint") or any(clean(t or "")[0] for t in told)
    if (
        request.plan.starts is Starts.TORCHRUN
        and (nodes := request.plan.launch.nodes) > 1
        and not is_placed
    ):
        which = "the name or address of the node that has --node-rank 0, the same on every node"
        raise Refusal(f"a job of {nodes} nodes needs --master-addr: {which}")
