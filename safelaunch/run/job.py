"""A job in the supervisor's process: its preflight, each attempt, and each attempt's report."""

from __future__ import annotations

import gc
import os

from ..base import console, procfs, timings
from ..base.console import report_internal_error, say
from ..base.errors import REFUSED, Refusal
from ..base.loop import Loop
from ..doctor import preflight
from ..model.events import Event
from ..model.verdict import END, RESTART, Decision
from ..plan.plan import announce
from ..plan.request import Request
from ..plan.variables import LEADER
from ..process import children
from ..process.signals import Signals
from ..report.reporter import Reporter
from .attempts import Attempts, Ending
from .supervisor import Supervisor

_ONLY_LINUX = "only Linux shows what ranks do: here exits and signals are handled, stalls are not"


def run(request: Request, from_guard: int) -> int:
    children.allow_many_files()
    gc.set_threshold(100_000)  # Evidence is many small tuples, and has no cycles.
    loop, code = Loop(), REFUSED
    signals = Signals(loop, from_guard, on_orphaned=_abandon)
    try:
        code = loop.run(_job(loop, request, signals))
    except Refusal as refusal:
        from ..report.files import refuse

        code = refuse(refusal, request.settings.run_dir)
    except Exception as error:
        report_internal_error(error, "the job could not be started")
    finally:
        children.kill_all()
    loop.run(_flush(loop, signals, patient=not code))
    return code


async def _job(loop: Loop, request: Request, signals: Signals) -> int:
    speaks = request.plan.supervisor == 0 and LEADER not in request.environ
    if speaks:
        _announce(request)
    env_fixes = await _preflight(loop, request, signals, speaks)
    reporter, attempts = Reporter(loop, request), Attempts(loop, request.plan)
    while True:
        supervisor = Supervisor(loop, request, signals, reporter, attempts)
        try:
            ending = await supervisor.run(env_fixes)
            if retry := supervisor.starter.retry(ending.code):
                request = retry
                continue
            leads = not supervisor.link.uplink
            await supervisor.starter.close()  # The report must come after all that the ranks wrote.
            await _report(reporter, ending, request.plan.attempt, leads)
        finally:
            await supervisor.starter.close()
            await supervisor.link.close()
        if not ending.again or signals.stopping:
            return 128 + signals.stopping if ending.again else ending.code
        request = request._replace(plan=attempts.begin_next())
        await reporter.publish(Event(Decision(RESTART), attempt=request.plan.attempt, leads=speaks))


def _announce(request: Request) -> None:
    for line in (
        announce(request.plan, request.site),
        *request.arguments.notes,
        *request.plan.notes,
    ):
        say(line)
    if not procfs.AVAILABLE:
        say(_ONLY_LINUX)


async def _preflight(
    loop: Loop, request: Request, signals: Signals, speaks: bool
) -> dict[str, str]:
    try:
        return await loop.in_thread(
            lambda: preflight.run(request, speaks, lambda: signals.stopping)
        )
    except Refusal:
        raise
    except Exception as error:
        report_internal_error(error, "the job starts without its preflight")
        return {}


async def _report(reporter: Reporter, ending: Ending, attempt: int, leads: bool) -> None:
    try:
        if ending.verdict:
            decision = Decision(END, ending.verdict)
            await reporter.publish(Event(decision, ending.evidence, attempt, ending.again, leads))
    except Exception as error:
        report_internal_error(error, "the report is incomplete")


async def _flush(loop: Loop, signals: Signals, patient: bool) -> None:
    """Wait for a slow reader, as the script would have; after a failure, only while it reads."""

    def left() -> int:
        return len(console.stdout.backlog) + len(console.stderr.backlog)

    while before := left():
        seconds = timings.TICK if signals.stopping else timings.SLOW_READER
        moved = await loop.wait_for(lambda: left() < before, seconds)
        if not moved and (signals.stopping or not patient):
            return


def _abandon() -> None:
    """The guard was killed, so this process and all below it must go at once."""
    children.kill_all()
    os._exit(137)
