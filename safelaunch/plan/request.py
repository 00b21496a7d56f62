"""The user's words and surroundings, worked out as far as they can be before anything starts."""

from __future__ import annotations

import binascii
import os
import shlex
import sys
from typing import NamedTuple

from ..base.errors import Refusal
from ..base.launch import StartedBy, Starts
from ..base.types import Environ
from ..base.words import count
from ..config.cli import Arguments
from ..config.command import Command
from ..config.settings import Settings
from ..sites.machine import Machine
from ..sites.site import TASK, Site
from .plan import Plan

LEADER_VARIABLE = "SAFELAUNCH_LEADER"  # from the outer safelaunch to those under its srun
NOTIFY = "SAFELAUNCH_NOTIFY"
ENV = "SAFELAUNCH_ENV"
_OF_ONE_JOB = """devices nodes node-rank master-addr master-port via run-dir python notify env
    resume-args""".split()
ENTRY = os.path.abspath(f"{__file__}/../../__main__.py")


class Request(NamedTuple):
    argv: tuple[str, ...]
    environ: Environ
    arguments: Arguments
    settings: Settings
    machine: Machine
    site: Site
    command: Command
    plan: Plan = Plan(Starts.ONE_PROCESS, "it is not planned yet")
    fault: Refusal | None = None  # of this supervisor alone, which the job's others must hear of

    @property
    def ranks_environ(self) -> dict[str, str]:
        return {**self.environ, **self.settings.env}

    def variable(self, name: str) -> str:
        """As the ranks would get it."""
        return self.settings.env.get(name, self.environ.get(name, ""))

    @property
    def is_first_supervisor(self) -> bool:
        """Of a job's supervisors, this is the one that says how it starts."""
        return self.plan.supervisor == 0 and self.plan.started_by is not StartedBy.OUR_SRUN

    @property
    def has_peers(self) -> bool:
        """Other supervisors are started together with this one, or by it."""
        return (
            self.plan.started_by is StartedBy.OUR_SRUN
            or self.plan.supervisors > 1
            or self.plan.starts is Starts.SRUN
        )

    @property
    def runs_launcher_on_each_node(self) -> bool:
        """Our srun runs the user's launcher once on each node. It holds on both sides of srun."""
        has_our_srun = self.plan.starts is Starts.SRUN or self.plan.started_by is StartedBy.OUR_SRUN
        return has_our_srun and self.command.is_launcher

    @property
    def own_command(self) -> list[str]:
        """This very launch, for srun to run on each node."""
        words = enumerate(self.argv, -len(self.argv))
        return [sys.executable, ENTRY, *(w for at, w in words if at not in self.arguments.secret)]

    @property
    def own_variables(self) -> dict[str, str]:
        """The options that may hold secrets, which a command line would show to every user."""
        pairs = [f"{name}={value}" for name, value in self.settings.env.items()]
        return {NOTIFY: "\n".join(self.settings.notify) or "off", ENV: shlex.join(pairs)}

    @property
    def gpus(self) -> tuple[str, ...]:
        """Those that the ranks on this host will use; all that are visible, if we cannot tell."""
        devices = self.settings.devices
        visible = self.machine.gpus
        if devices and devices.picks and self.plan.launch.ours:
            return tuple(
                visible[pick] if pick < len(visible) else str(pick) for pick in devices.picks
            )
        return visible[: self.plan.launch.devices or None]

    @property
    def job_id(self) -> str:
        """The scheduler's, as its own commands show it."""
        environ = self.environ
        if environ.get("SLURM_JOB_ID") and environ.get("SLURM_ARRAY_TASK_ID"):
            return f"{environ.get('SLURM_ARRAY_JOB_ID')}_{environ['SLURM_ARRAY_TASK_ID']}"
        names = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"]
        names += ["JOB_ID"] if "SGE_ROOT" in environ else []
        return next(filter(None, map(environ.get, names)), "")

    @property
    def slurm_job(self) -> str:
        return self.job_id if self.environ.get("SLURM_JOB_ID") else ""

    @property
    def for_another_job(self) -> list[str]:
        """In place of `python`, for a job that the script submits. It is to be watched alike."""
        flags = [f for f in self.arguments.flags if f.option not in _OF_ONE_JOB]
        return [sys.executable, ENTRY, *(f"--{f.option}={f.text}" for f in flags), "--python"]

    def torchrun_value(self, option: str) -> str:
        """As torchrun would read it, from its flag or its variable."""
        flags = dict(word.partition("=")[::2] for word in self.arguments.torchrun)
        return flags.get(f"--{option}", self.environ.get(f"PET_{option.upper()}", ""))

    @property
    def is_elastic(self) -> bool:
        if self.settings.nodes:
            return self.settings.nodes.least < self.settings.nodes.most
        least, _, most = self.environ.get("PET_NNODES", "").partition(":")
        return most not in ("", least)

    @property
    def torchrun_restarts(self) -> int:
        """How many restarts our torchrun may make itself.

        An elastic one must restart the ranks to admit or lose a node. A pasted `--max-restarts`
        is torchrun's too, because the script may read its count in TORCHELASTIC_RESTART_COUNT.
        """
        given = self.settings.given.get("restarts")
        is_pasted = bool(given and given.origin.startswith("--max"))
        is_pasted &= not self.settings.resume_args  # torchrun would not add those.
        return (
            self.settings.restarts
            if self.plan.starts is Starts.TORCHRUN and (self.is_elastic or is_pasted)
            else 0
        )

    @property
    def common_id(self) -> str:
        """A run id that all of a job's supervisors work out alike, where they do not confer."""
        settings, plan, name = self.settings, self.plan, ""
        if self.site.kind == TASK and plan.supervisors > 1:
            name = self.site.job
        elif plan.starts is Starts.TORCHRUN and plan.launch.nodes > 1:
            master = settings.master_addr or self.site.master_addr or self.variable("MASTER_ADDR")
            rdzv = [word for word in self.arguments.torchrun if word.startswith("--rdzv_id")]
            name = f"{master} {settings.master_port} {rdzv}"
        if not name:
            return ""
        return f"job-{binascii.crc32(os.fsencode(name)):08x}"


def announce(request: Request) -> str:
    """Return safelaunch's first line, which says what it starts and why."""
    plan = request.plan
    launch = plan.launch
    if request.runs_launcher_on_each_node:
        return f"running the launcher on each of {launch.nodes} nodes under srun ({plan.reason})"
    if not launch.world:
        return f"starting 1 process ({plan.reason})"
    nodes = f" on {launch.nodes} nodes" if launch.nodes > 1 else ""
    under = f" under {plan.starts.value}" if plan.starts.is_our_launcher else ""
    verb = (
        "supervising" if plan.started_by is not StartedBy.USER and not launch.ours else "starting"
    )
    return f"{verb} {count(launch.world, 'rank')}{nodes}{under} ({plan.reason})"
