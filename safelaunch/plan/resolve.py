"""From the command line to a `Request`. Only this file of the folder asks the system anything."""

from collections.abc import Sequence

from .. import sites
from ..base.addresses import clean
from ..base.errors import Refusal
from ..config.cli import AFTER_SCRIPT, Arguments
from ..config.command import Command, resolve
from ..config.settings import Given, load
from ..sites.machine import survey
from ..sites.site import TASK, Environ, Site
from . import restarts
from .plan import check_gpus, decide
from .request import Request


def resolve_request(argv: Sequence[str], arguments: Arguments, environ: Environ) -> Request:
    settings = load(arguments.flags, environ)
    machine = survey({**environ, **settings.env})
    site = sites.detect(environ, machine)
    if settings.via == "local" and not site.owns_rendezvous:
        site = Site()
    # One of several that refuses by itself would leave the others waiting, so it links first.
    has_peers, fault = site.kind == TASK and site.tasks > 1, None
    try:
        command = resolve(arguments, settings.python, settings.env.get("PATH"))
    except Refusal as refusal:
        if not has_peers:
            raise
        command, fault = Command((), devices_words=tuple(arguments.devices_after_script())), refusal
    if command.devices_words:
        number = "=".join(command.devices_words).partition("=")[2]
        settings = load([*arguments.flags, Given("devices", number, AFTER_SCRIPT)], environ)
    plan = decide(settings, arguments, command, site, machine)
    request = Request(tuple(argv), environ, arguments, settings, machine, site, command, plan)
    _check_master(request)
    try:
        check_gpus(settings, plan, site, machine, request.ranks_environ)
    except Refusal as refusal:
        if not has_peers:
            raise
        fault = refusal
    return request._replace(plan=restarts.allow(request), fault=fault)


def _check_master(request: Request) -> None:
    told = (request.settings.master_addr, request.site.master_addr, request.variable("MASTER_ADDR"))
    is_placed = request.torchrun_value("rdzv_endpoint") or any(clean(t or "")[0] for t in told)
    if request.plan.has_agent and (nodes := request.plan.launch.nodes) > 1 and not is_placed:
        which = "the name or address of the node that has --node-rank 0, the same on every node"
        raise Refusal(f"a job of {nodes} nodes needs --master-addr: {which}")
