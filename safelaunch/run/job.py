"""A job in the supervisor's process: each attempt from its rendezvous to its report."""

from __future__ import annotations

import gc
import os

from ..base import console, procfs
from ..base.console import say
from ..base.errors import REFUSED, Refusal
from ..base.loop import Loop
from ..doctor import preflight
from ..link.link import Team
from ..model.events import Event
from ..model.verdict import END, Decision
from ..plan.plan import SRUN, announce
from ..plan.request import Request
from ..plan.variables import LEADER, Run
from ..process import children
from ..process.signals import Signals
from ..report.reporter import Reporter
from . import start
from .degraded import apologise, stand_by
from .group import Group
from .leader import Leader
from .post import Ending, Post
from .restarts import Restarts
from .supervisor import watch

_ONLY_LINUX = "only Linux shows what ranks do: here exits and signals are handled, stalls are not"


def run(request: Request, from_guard: int) -> int:
    children.allow_many_files()
    gc.set_threshold(100_000)  # evidence is many small tuples, and has no cycles
    loop = Loop()
    signals = Signals(loop, from_guard, _abandon)
    reporter, code = Reporter(request), REFUSED
    try:
        code = _attempts(request, loop, signals, reporter)
    except Refusal as refusal:
        from ..report.files import refuse

        code = refuse(refusal, request.settings.run_dir)
    except Exception as error:
        apologise(error, "the job could not be started")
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
        lines = [announce(request.plan, request.site), *request.line.notes, *request.plan.notes]
        lines += [_ONLY_LINUX] * (not procfs.AVAILABLE)
        for line in (*lines, *restarts.notes):
            say(line)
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
        apologise(error, "the job starts without its preflight")
        return {}


def _attempt(post: Post, reporter: Reporter, restarts: Restarts, run: Run) -> Ending:
    def run_once(post: Post) -> Ending:
        prepared = start.prepare(post, reporter, run)
        post.loop.step()
        if post.signals.stopping:
            return Ending(128 + post.signals.stopping)
        endpoint = start.start(post, reporter, prepared)
        try:
            return watch(post, Leader(post, reporter, endpoint, restarts.allows))
        except Exception as error:
            apologise(error, "from now on it only waits for the job and forwards signals")
            return stand_by(post)

    if post.request.plan.via == SRUN:
        from .steps import in_a_step

        ending = in_a_step(post, run_once)
    else:
        ending = run_once(post)
    post.group.close()  # so that the report comes after all that the ranks wrote
    try:
        if ending.verdict:
            decision, leads = Decision(END, ending.verdict), not post.team.uplink
            reporter.publish(
                Event(decision, ending.evidence, restarts.attempt, ending.again, leads)
            )
    except Exception as error:
        apologise(error, "the report is incomplete")
    return ending
