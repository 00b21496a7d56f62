"""The `Request` record: everything that is known about a launch before any process starts.

`resolve.py` builds it, and most of the rest of safelaunch reads it. A supervisor is one safelaunch
process that watches ranks; a job may have several, and each has its own request. "Our srun" is an
srun that safelaunch runs itself, to start another supervisor in each Slurm task.
"""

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

# The safelaunch that runs our srun sets this, to tell the supervisors in its tasks how to reach it.
LEADER_VARIABLE = "SAFELAUNCH_LEADER"
NOTIFY = "SAFELAUNCH_NOTIFY"
ENV = "SAFELAUNCH_ENV"
# These options apply to this job alone, and are not passed on to a job that the script submits.
_NOT_FOR_OTHER_JOBS = """devices nodes node-rank master-addr master-port via run-dir python notify
    env resume-args""".split()
ENTRY = os.path.abspath(f"{__file__}/../../__main__.py")  # `python ENTRY` runs this safelaunch.


class Request(NamedTuple):
    """What the user asked for, where we are running, and the plan that follows from the two."""

    argv: tuple[str, ...]  # safelaunch's own arguments
    environ: Environ  # safelaunch's own environment, without the values of --env
    arguments: Arguments
    settings: Settings
    machine: Machine
    site: Site
    command: Command
    plan: Plan = Plan(Starts.ONE_PROCESS, "it is not planned yet")
    # A refusal that may apply to this supervisor alone, such as a script that is missing on its
    # node. It is raised only later, so that the job's other supervisors can be told of it.
    fault: Refusal | None = None

    @property
    def ranks_environ(self) -> dict[str, str]:
        """A new copy of our environment, with the values of --env applied.

        Decisions about the ranks read this and not `environ`, so that they take --env into account.
        """
        return {**self.environ, **self.settings.env}

    def variable(self, name: str) -> str:
        """Return a variable's value from --env or else from our environment. Empty if unset."""
        return self.settings.env.get(name, self.environ.get(name, ""))

    @property
    def is_first_supervisor(self) -> bool:
        """Whether this is the one supervisor of the job that prints the messages at launch."""
        return self.plan.supervisor == 0 and self.plan.started_by is not StartedBy.OUR_SRUN

    @property
    def has_peers(self) -> bool:
        """Whether other supervisors are started together with this one, or by it.

        If so, they must connect and agree on the run, such as its folder, before the ranks start.
        """
        return (
            self.plan.started_by is StartedBy.OUR_SRUN
            or self.plan.supervisors > 1
            or self.plan.starts is Starts.SRUN
        )

    @property
    def runs_launcher_on_each_node(self) -> bool:
        """Whether our srun runs the user's launcher once on each node.

        This is true both in the supervisor that runs srun and in those that srun starts.
        """
        has_our_srun = self.plan.starts is Starts.SRUN or self.plan.started_by is StartedBy.OUR_SRUN
        return has_our_srun and self.command.is_launcher

    @property
    def own_command(self) -> list[str]:
        """The command that repeats this launch, for our srun to run in each task.

        It leaves out --notify and --env, which travel in `own_variables`.
        """
        secret = self.arguments.secret  # These indexes are negative.
        words = [
            word for index, word in enumerate(self.argv, -len(self.argv)) if index not in secret
        ]
        return [sys.executable, ENTRY, *words]

    @property
    def own_variables(self) -> dict[str, str]:
        """--notify and --env as variables: they may hold secrets, and anyone can read an argv."""
        pairs = [f"{name}={value}" for name, value in self.settings.env.items()]
        return {NOTIFY: "\n".join(self.settings.notify) or "off", ENV: shlex.join(pairs)}

    @property
    def gpus(self) -> tuple[str, ...]:
        """The GPUs that this host's ranks will use, or all the visible ones if we cannot tell."""
        devices = self.settings.devices
        visible = self.machine.gpus
        if devices and devices.picks and self.plan.launch.ours:
            return tuple(
                visible[pick] if pick < len(visible) else str(pick) for pick in devices.picks
            )
        return visible[: self.plan.launch.devices or None]

    @property
    def job_id(self) -> str:
        """The scheduler's id for the job, as its own commands show it. Empty outside a job."""
        environ = self.environ
        if environ.get("SLURM_JOB_ID") and environ.get("SLURM_ARRAY_TASK_ID"):
            return f"{environ.get('SLURM_ARRAY_JOB_ID')}_{environ['SLURM_ARRAY_TASK_ID']}"
        names = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"]
        if "SGE_ROOT" in environ:
            names.append("JOB_ID")
        return next(filter(None, map(environ.get, names)), "")

    @property
    def slurm_job(self) -> str:
        """The id of the Slurm job. Empty outside Slurm."""
        return self.job_id if self.environ.get("SLURM_JOB_ID") else ""

    @property
    def command_for_submitted_jobs(self) -> list[str]:
        """The command that replaces `python` in a job that the script submits through submitit.

        That job is then supervised with the same options. The interpreter has to be appended.
        """
        flags = [
            f"--{flag.option}={flag.text}"
            for flag in self.arguments.flags
            if flag.option not in _NOT_FOR_OTHER_JOBS
        ]
        return [sys.executable, ENTRY, *flags, "--python"]

    def torchrun_value(self, option: str) -> str:
        """Return a torchrun option's value, from its last flag or else its PET_* variable.

        This shows what the user has chosen, such as the rendezvous, so that our plan can follow it.
        """
        for word in reversed(self.arguments.torchrun):
            flag, _, value = word.partition("=")
            if flag == f"--{option}":
                return value
        return self.environ.get(f"PET_{option.upper()}", "")

    @property
    def is_elastic(self) -> bool:
        """Whether the number of nodes is a range, from --nodes or from PET_NNODES."""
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
        # torchrun would not add --resume-args, so with those we make the restarts ourselves.
        is_left_to_torchrun = self.is_elastic or (is_pasted and not self.settings.resume_args)
        if self.plan.starts is Starts.TORCHRUN and is_left_to_torchrun:
            return self.settings.restarts
        return 0

    @property
    def common_id(self) -> str:
        """A run id that all of a job's supervisors compute alike, without talking to each other.

        It is empty if this supervisor has no others that another launcher or the user started.
        """
        settings, plan = self.settings, self.plan
        identity = ""
        if self.site.kind == TASK and plan.supervisors > 1:
            identity = self.site.job
        elif plan.starts is Starts.TORCHRUN and plan.launch.nodes > 1:
            master = settings.master_addr or self.site.master_addr or self.variable("MASTER_ADDR")
            rdzv_id = [word for word in self.arguments.torchrun if word.startswith("--rdzv_id")]
            identity = f"{master} {settings.master_port} {rdzv_id}"
        if not identity:
            return ""
        return f"job-{binascii.crc32(os.fsencode(identity)):08x}"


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
    is_started_by_another = plan.started_by is not StartedBy.USER and not launch.ours
    verb = "supervising" if is_started_by_another else "starting"
    return f"{verb} {count(launch.world, 'rank')}{nodes}{under} ({plan.reason})"
