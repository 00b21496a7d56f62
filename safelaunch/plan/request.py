"""The user's words and surroundings, worked out as far as they can be before anything starts."""

from __future__ import annotations

import os
import sys
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .. import sites
from ..base.addresses import clean
from ..base.errors import Refusal
from ..config.cli import AFTER_SCRIPT, Line
from ..config.command import Command, resolve
from ..config.settings import Given, Settings, load
from ..sites.machine import Machine, survey
from ..sites.site import TASK, Site
from .commands import rdzv_endpoint
from .plan import TORCHRUN, Plan, check_gpus, decide
from .variables import Environment, Run, build

ENTRY = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "__main__.py")


class Request(NamedTuple):
    argv: tuple[str, ...]
    environ: Mapping[str, str]
    line: Line
    settings: Settings
    machine: Machine
    site: Site
    command: Command
    plan: Plan
    fault: Refusal | None = None  # of this copy alone, which the job's other copies must hear of

    def environment(self, run: Run) -> Environment:
        return build(
            self.environ, self.settings, self.command, self.site, self.machine, self.plan, run
        )

    @property
    def common_id(self) -> str:
        """A run id that all copies of a job work out alike, where they do not confer first."""
        settings, plan, name = self.settings, self.plan, ""
        if self.site.kind == TASK and plan.copies > 1:
            name = self.site.job
        elif plan.via == TORCHRUN and plan.launch.nodes > 1:
            master = settings.master_addr or self.site.master_addr or self.variable("MASTER_ADDR")
            rdzv = [word for word in self.line.torchrun if word.startswith("--rdzv_id")]
            name = f"{master} {settings.master_port} {rdzv}"
        return f"job-{zlib.crc32(os.fsencode(name)):08x}" if name else ""

    def variable(self, name: str) -> str:
        """As the ranks would get it."""
        return self.settings.env.get(name, self.environ.get(name, ""))


def understand(argv: Sequence[str], line: Line, environ: Mapping[str, str]) -> Request:
    settings = load(line.flags, environ)
    machine = survey({**environ, **settings.env})
    site = sites.detect(environ, machine)
    if settings.via == "local" and not site.owns_rendezvous:
        site = Site()
    has_peers, fault = site.kind == TASK and site.tasks > 1, None
    try:
        command = resolve(line, settings.python, settings.env.get("PATH"))
    except Refusal as refusal:
        if not has_peers:
            raise
        command, fault = Command((), devices_words=tuple(line.devices_after_script())), refusal
    if command.devices_words:
        number = "=".join(command.devices_words).partition("=")[2]
        settings = load([*line.flags, Given("devices", number, AFTER_SCRIPT)], environ)
    plan = decide(settings, line, command, site, machine)
    told = (settings.master_addr, site.master_addr, {**environ, **settings.env}.get("MASTER_ADDR"))
    is_placed = any(clean(text or "")[0] for text in told) or rdzv_endpoint(environ, line)
    if plan.via == TORCHRUN and plan.launch.nodes > 1 and not is_placed:
        raise Refusal(
            f"a job of {plan.launch.nodes} nodes needs --master-addr: the name or address of the "
            "node that has --node-rank 0, the same on every node"
        )
    try:
        check_gpus(settings, plan, site, machine)
    except Refusal as refusal:
        if not has_peers:
            raise
        fault = refusal
    return Request(tuple(argv), environ, line, settings, machine, site, command, plan, fault)


def own_command(request: Request) -> list[str]:
    """This very launch, for srun to run on each node."""
    return [sys.executable, ENTRY, *request.argv]
