"""A job in the supervisor's process: each attempt from its rendezvous to its report."""

from __future__ import annotations

import os

from . import console, meeting, wire
from .console import say
from .doctor import preflight
from .errors import REFUSED, Refusal
from .link.team import Team
from .plan import commands
from .plan.plan import RANKS, SRUN, TORCHRUN, announce
from .plan.variables import LEADER, Run
from .rendezvous import Meeting
from .report.reporter import Reporter
from .request import Request, own_command
from .restarts import Restarts
from .supervise import children, procfs, watch
from .supervise.group import Group
from .supervise.leader import Leader
from .supervise.loop import Loop
from .supervise.post import Ending, Post
from .supervise.signals import Signals


def run(request: Request, from_guard: int) -> int:
    children.allow_many_files()
    loop = Loop()
    signals = Signals(loop, from_guard, _abandon)
    reporter, code = Reporter(request), REFUSED
    try:
        code = _attempts(request, loop, signals, reporter)
    except Refusal as refusal:
        code = reporter.refuse(refusal)
    except Exception as error:
        watch.apologise(error, "the job could not be started")
    finally:
        children.kill_all()
    _flush(loop, signals, patient=not code)
    return code


def _abandon() -> None:
    """The guard was killed."""
    children.kill_all()
    os._exit(137)


def _flush(loop: Loop, signals: Signals, patient: bool) -> None:
    """Wait for a slow reader, as the script would have; after a failure, only while it reads."""

    def left() -> int:
        return len(console.stdout.backlog) + len(console.stderr.backlog)

    while before := left():
        moved = loop.until(lambda: left() < before, 1 if signals.stopping else 5)
        if not moved and (signals.stopping or not patient):
            return


def _attempts(request: Request, loop: Loop, signals: Signals, reporter: Reporter) -> int:
    restarts = Restarts(request)
    speaks = request.plan.copy == 0 and LEADER not in request.environ
    if speaks:
        for line in (
            announce(request.plan, request.site),
            *request.line.notes,
            *request.plan.notes,
        ):
            say(line)
        restarts.say_if_ignored()
        if not procfs.AVAILABLE:
            say(
                "only Linux shows what ranks do: here exits and signals are handled, stalls are not"
            )
    cures = _preflight(request, loop, signals, speaks)
    while True:
        group = Group(loop, request.plan, request.machine.host, request.command.is_launcher)
        signals.on_child = group.reap
        post = Post(request, loop, signals, group, Team(loop, request, restarts.attempt))
        try:
            ending = _attempt(post, reporter, restarts, Run(attempt=restarts.attempt, cures=cures))
        finally:
            group.close()
            post.team.close()
        if not ending.again or signals.stopping:
            return 128 + signals.stopping if ending.again else ending.code
        restarts.begin_next(speaks and not post.team.uplink)


def _preflight(request: Request, loop: Loop, signals: Signals, speaks: bool) -> dict[str, str]:
    try:
        return preflight.run(request, speaks, lambda: loop.until(lambda: signals.stopping, 0))
    except Refusal:
        raise
    except Exception as error:
        watch.apologise(error, "the job starts without its preflight")
        return {}


def _attempt(post: Post, reporter: Reporter, restarts: Restarts, run: Run) -> Ending:
    request, group = post.request, post.group
    if request.plan.via == SRUN:
        from .steps import Step

        step = Step(request)
        ending = _start_and_watch(post, reporter, restarts, run)
        if step.found_no_room(post):
            post.team.reopen()
            group.roster.slots.clear()
            overlapping = post._replace(
                request=request._replace(site=request.site._replace(overlap=True))
            )
            ending = _start_and_watch(overlapping, reporter, restarts, run)
            step.found_no_room(overlapping)
    else:
        ending = _start_and_watch(post, reporter, restarts, run)
    group.close()  # so that the report comes after all that the ranks wrote
    try:
        reporter.final(ending, restarts.attempt, leads=not post.team.uplink)
    except Exception as error:
        watch.apologise(error, "the report is incomplete")
    return ending


def _start_and_watch(post: Post, reporter: Reporter, restarts: Restarts, run: Run) -> Ending:
    request = post.request
    found = Meeting() if request.plan.via == SRUN else _meet(post, reporter)
    run = run._replace(id=reporter.run_id, socket=post.group.probes.name, meeting=found)
    post.group.probes.identity = {
        "run": run.id,
        "pid": os.getppid(),
        "command": request.command.typed,
    }
    post.loop.step()
    if post.signals.stopping:
        return Ending(128 + post.signals.stopping)
    endpoint = _start(post, reporter, run)
    try:
        return watch.watch(post, Leader(post, reporter, endpoint, restarts.allows))
    except Exception as error:
        watch.apologise(error, "from now on it only waits for the job and forwards signals")
        return watch.stand_by(post)


def _meet(post: Post, reporter: Reporter) -> Meeting:
    request, link = post.request, post.team.hub or post.team.uplink
    if not link or request.plan.via != RANKS or request.site.owns_rendezvous:
        return meeting.arrange(request)
    from .link import muster

    chair = (
        muster.Chair(post.team.hub, reporter.run_id, request.plan.copies) if post.team.hub else None
    )
    found, run_id = muster.attend(post.loop, request, link, chair, lambda: post.signals.stopping)
    reporter.agree_on(run_id)
    return found


def _start(post: Post, reporter: Reporter, run: Run) -> str:
    """Gives the endpoint at which the ranks are to meet."""
    request, group, team = post.request, post.group, post.team
    settings, plan = request.settings, request.plan
    if plan.via == SRUN:
        from .link.muster import Chair

        assert team.hub
        team.chair = Chair(team.hub, run.id, plan.copies)
        argv, env = commands.srun(
            request.environ, settings, request.site, plan, own_command(request)
        )
        env[LEADER] = wire.encode(team.hub.invitation).decode().strip()
        env.update(SAFELAUNCH_RUN_ID=run.id, SAFELAUNCH_RESTART_COUNT=str(run.attempt))
        group.start(argv, [env], None)
        return ""
    if team.under_our_srun:
        run = run._replace(attempt=int(request.environ["SAFELAUNCH_RESTART_COUNT"]))
    each, notes = request.environment(run)
    argv = list(request.command.argv)
    if plan.via == TORCHRUN:
        logs = reporter.folder if settings.log_ranks else ""
        argv = commands.torchrun(
            request.environ, settings, request.line, request.command, plan, run.meeting, logs
        )
        rdzv = commands.rdzv_endpoint(request.environ, request.line)
        group.observer.agent_endpoint = rdzv or f"{run.meeting.address}:{run.meeting.port}"
    if not run.attempt:
        for note in (
            *(run.meeting.notes if not plan.first_local_rank else ()),
            *(notes if not plan.copy else ()),
        ):
            say(note)
    reporter.variables = each[0]
    if request.fault:
        group.fail_to_start(request.fault)
    else:
        group.start(argv, each, reporter.folder if settings.log_ranks else None)
    return f"{each[0].get('MASTER_ADDR')}:{each[0].get('MASTER_PORT')}" if plan.launch.world else ""
