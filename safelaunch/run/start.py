"""From a plan to running processes: the rendezvous, the variables, the command."""

from __future__ import annotations

import os

from ..base import wire
from ..base.console import say
from ..plan import commands
from ..plan.plan import RANKS, SRUN, TORCHRUN
from ..plan.request import own_command
from ..plan.variables import LEADER, Run
from ..rendezvous import meeting
from ..rendezvous.endpoints import Meeting
from ..report.reporter import Reporter
from .post import Post


def prepare(post: Post, reporter: Reporter, run: Run) -> Run:
    request, probes = post.request, post.group.probes
    found = Meeting() if request.plan.via == SRUN else _meet(post, reporter)
    probes.identity = dict(run=reporter.run_id, pid=os.getppid(), command=request.command.typed)  # noqa: C408
    if post.team.under_our_srun:
        run = run._replace(attempt=int(request.environ["SAFELAUNCH_RESTART_COUNT"]))
    return run._replace(id=reporter.run_id, socket=probes.name, meeting=found)


def _meet(post: Post, reporter: Reporter) -> Meeting:
    request, hub = post.request, post.team.hub
    link = hub or post.team.uplink
    if not link or request.plan.via != RANKS or request.site.owns_rendezvous:
        return meeting.arrange(request)
    from ..link import negotiation

    chair = negotiation.Chair(hub, reporter.files.name, request.plan.copies) if hub else None
    found, run_id = negotiation.attend(
        post.loop, request, link, chair, lambda: post.signals.stopping
    )
    reporter.adopt(run_id)
    return found


def start(post: Post, reporter: Reporter, run: Run) -> str:
    """Gives the endpoint at which the ranks are to meet, if we know it."""
    request, group, found = post.request, post.group, run.meeting
    environ, settings, plan = request.environ, request.settings, request.plan
    if plan.via == SRUN:
        _start_srun(post, run)
        return ""
    each, notes = request.environment(run)
    argv, logs = list(request.command.argv), reporter.files.folder if settings.log_ranks else ""
    if plan.via == TORCHRUN:
        argv = commands.torchrun(
            environ, settings, request.line, request.command, plan, found, logs
        )
        rdzv = commands.rdzv_endpoint(environ, request.line)
        group.observer.agent_endpoint = rdzv or f"{found.address}:{found.port}"
    if not run.attempt and not plan.first_local_rank:  # once for each node, or for the job
        for note in (*found.notes, *(() if plan.copy else notes)):
            if note.partition("=")[0] not in settings.env:  # which would undo the change
                say(note)
    reporter.files.variables = env = each[0]
    if request.fault:
        group.fail_to_start(request.fault)
    else:
        group.start(argv, each, logs)
    return f"{env.get('MASTER_ADDR')}:{env.get('MASTER_PORT')}" if plan.launch.world else ""


def _start_srun(post: Post, run: Run) -> None:
    from ..link.negotiation import Chair

    request, hub = post.request, post.team.hub
    assert hub
    post.team.chair = Chair(hub, run.id, request.plan.copies)
    inner = own_command(request)
    argv, env = commands.srun(request.environ, request.settings, request.site, request.plan, inner)
    env[LEADER] = wire.encode(hub.invitation).decode().strip()
    env.update(SAFELAUNCH_RUN_ID=run.id, SAFELAUNCH_RESTART_COUNT=str(run.attempt))
    post.group.start(argv, [env], "")
