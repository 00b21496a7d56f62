"""The supervisor's process, from the command line to the start of each attempt."""

from __future__ import annotations

import errno
import os
import re
import signal
import time
from collections.abc import Callable
from functools import partial
from math import inf

from .. import __version__
from ..base import console, debug_log, procfs, timings
from ..base.console import say
from ..base.debug_log import report_internal_error
from ..base.errors import REFUSED, Killed, Refusal
from ..base.folders import RUNS
from ..base.iterables import T
from ..base.launch import StartedBy, StartInfo
from ..base.loop import Loop
from ..base.types import Callback
from ..base.words import signal_name
from ..config.cli import Arguments
from ..config.help import completion, help_text
from ..doctor import preflight
from ..plan import SOCKET_PREFIX, Endpoint, Request, Run, announce, spares
from ..plan.resolve import on_site, resolve_request
from ..process import children
from ..process.children import kill_all, of_the_job
from ..process.signals import Signals
from ..starters import starter_for
from .dry_run import describe

_ONLY_LINUX = "only Linux shows what ranks do: here exits and signals are handled, stalls are not"
_FOREIGN_PROC = (
    "/proc belongs to another pid namespace: here exits and signals are handled, stalls are not. "
    "Mount a /proc for this one, as with unshare --mount-proc"
)


def run(words: list[str], start_info: StartInfo, from_guard: int) -> int:
    loop, arguments, request, code = Loop(), Arguments(), None, REFUSED
    signals = Signals(loop, from_guard, on_orphaned=partial(_abandon, words, start_info))
    environ = dict(os.environ)

    def unless_stopped(call: Callable[[], T]) -> T | None:
        """A hung mount, scheduler or DNS may hold the call up, and a signal must still end it."""
        return loop.run(loop.within(inf, call, unless=signals.is_stopping))

    try:
        arguments.parse(words)
        if arguments.asks:
            code = console.show(_answer(arguments))
        elif not (request := unless_stopped(lambda: resolve_request(words, arguments, environ))):
            code = 128 + signals.stopping
        elif request.settings.dry_run:
            text = unless_stopped(partial(describe, request))
            code = console.show(text) if text else 128 + signals.stopping
        else:
            children.allow_many_files()
            code = loop.run(_job(loop, request, signals, _new_run(request, start_info)))
    except Refusal as refusal:
        from .attempts import refuse

        code = loop.run(refuse(loop, refusal, request, arguments, environ))
    except Exception as error:
        if getattr(error, "errno", 0) == errno.EMFILE:
            say("there are too few file descriptors for these ranks; raise `ulimit -n`")
        else:
            report_internal_error(error, "the job could not be started")
    kill_all(spared=frozenset(() if code else of_the_job()))
    debug_log.log("exiting with code %d", code)
    debug_log.flush()
    loop.run(_flush(loop, signals, has_succeeded=not code))
    return code


def _answer(arguments: Arguments) -> str:
    if arguments.asks == "completion":
        return completion(arguments.shell)
    return help_text() if arguments.asks == "help" else f"safelaunch {__version__}"


def _new_run(request: Request, start_info: StartInfo) -> Run:
    job = re.sub(r"[^\w.]", "", request.job_id)[:40]
    date = time.strftime("%Y%m%d-%H%M%S", time.localtime(start_info.time))
    name = "-".join(filter(None, (date, job and f"job{job}", str(start_info.pid))))
    return Run(
        name, folder=os.path.join(RUNS, name), started=start_info.time, supervisor=os.getpid()
    )


async def _job(loop: Loop, request: Request, signals: Signals, run: Run) -> int:
    site = request.site
    if not request.has_peers:  # Otherwise the supervisors have yet to agree on the run folder.
        _configure_log(request, request.settings.run_dir or run.folder)
    if site.guessed_local_tasks or (site.guessed_nodes and site.nodes > 1):
        request = await _with_its_node(loop, request, signals.is_stopping)
    if request.is_first_supervisor:
        notes = [*request.arguments.notes, *request.plan.notes]
        notes += [] if procfs.AVAILABLE else [_FOREIGN_PROC if procfs.IS_FOREIGN else _ONLY_LINUX]
        for line in (announce(request), *notes):
            say(line)
    request, fixes = await _preflight(loop, request, signals.is_stopping)
    run = run._replace(env_fixes=fixes)
    attempts = None
    while True:
        starter, link, endpoint = starter_for(request.plan)(loop, request), None, None
        try:
            if request.has_peers:
                from ..link.link import Link
                from ..link.negotiation import meet

                link = Link(loop, request, signals.from_leader)
                run, endpoint = await meet(link, run._replace(agreed_id=""), signals.is_stopping)
            endpoint = endpoint or await loop.in_thread(partial(starter.find_endpoint, request))
            if signals.stopping:
                return 128 + signals.stopping
            attempt = _as_this_attempt(run, request, endpoint)
            _configure_log(request, attempt.folder)
            _log_start(request, attempt)
            await starter.start(attempt)
            if request.is_first_supervisor and request.settings.show_ranks and not attempt.attempt:
                say(f"the ranks that are not shown write to {attempt.folder}/rankN.log")
            # The ranks start first. Then all the rest is loaded, since the package may be upgraded.
            from .attempts import Attempts

            attempts = attempts or Attempts(loop, signals)
            outcome = await attempts.watch(starter, link, attempt)
        finally:
            starter.close()
            await starter.logs.files.flush(loop, signals.is_stopping())
            if link:
                await link.close()
        if isinstance(outcome, int):
            return outcome
        request = outcome


def _configure_log(request: Request, folder: str) -> None:
    """Give each supervisor a log of its own, since appends from several nodes can be lost."""
    number = request.plan.supervisor or request.plan.node
    is_leader = not number and request.plan.started_by is not StartedBy.OUR_SRUN
    name = "safelaunch.log" if is_leader else f"safelaunch-{number}.log"
    debug_log.configure(folder, name, request.settings.debug)


def _log_start(request: Request, run: Run) -> None:
    host = request.machine.host
    debug_log.log("safelaunch %s on %s, pid %d", __version__, host, os.getppid())
    debug_log.log("attempt %d: %s", run.attempt, announce(request))
    if run.endpoint.port:
        debug_log.log("the ranks meet at %s:%d", run.endpoint.address, run.endpoint.port)
    for name, given in request.settings.given.items():
        value = "(hidden)" if given.option in ("env", "notify") else given.text
        debug_log.log("option %s = %s, from %s", name, value, given.origin)


async def _with_its_node(loop: Loop, request: Request, stop: Callback) -> Request:
    from ..link import node_layout

    site = await node_layout.take(loop, request, stop)
    return request if site == request.site else on_site(request, site)


async def _preflight(
    loop: Loop, request: Request, stop: Callback
) -> tuple[Request, dict[str, str]]:
    """Gives the request for the nodes that have passed, and the variables that those need."""
    try:
        return request, await loop.in_thread(lambda: preflight.run(request, stop))
    except Refusal as refusal:
        may_go_on = request.settings.restarts and set(refusal.hosts) & set(request.site.hosts)
        if not may_go_on or not (narrowed := spares.without(request, refusal.hosts)):
            raise
        say(f"{refusal.problem}; going on without {', '.join(refusal.hosts)}")
        return await _preflight(loop, narrowed, stop)
    except Exception as error:
        report_internal_error(error, "the job starts without its preflight")
        return request, {}


def _as_this_attempt(run: Run, request: Request, endpoint: Endpoint) -> Run:
    agreed = run.agreed_id
    attempt = request.plan.attempt
    if (
        request.plan.started_by is StartedBy.OUR_SRUN
    ):  # The restarts are then the leader's to count, too.
        agreed = agreed or request.environ["SAFELAUNCH_RUN_ID"]
        attempt = int(request.environ["SAFELAUNCH_RESTART_COUNT"])
    socket = f"{SOCKET_PREFIX}{os.getuid()}-{os.urandom(8).hex()}" if procfs.AVAILABLE else ""
    return run._replace(
        id=agreed or request.common_id or run.id,
        folder=request.settings.run_dir or os.path.join(RUNS, agreed or run.id),
        attempt=attempt,
        socket=socket,
        endpoint=endpoint,
    )


async def _flush(loop: Loop, signals: Signals, has_succeeded: bool) -> None:
    """A slow reader is waited for while it reads. For the ranks' output, as the script would."""

    def left() -> int:
        return len(console.stdout.backlog) + len(console.stderr.backlog)

    while before := left():
        seconds = timings.TICK if signals.stopping else timings.SLOW_READER
        moved = await loop.wait_for(lambda: left() < before, seconds)
        is_owed = any(s.backlog and s.has_ranks_output for s in (console.stdout, console.stderr))
        if not moved and (signals.stopping or not (has_succeeded and is_owed)):
            return


def _abandon(words: list[str], start_info: StartInfo) -> None:
    """The guard was killed, so all that is below this process must go at once."""
    try:
        kill_all()
        report_kill(words, start_info, "safelaunch", signal.SIGKILL)
    finally:
        os._exit(128 + signal.SIGKILL)


def report_kill(words: list[str], start_info: StartInfo, victim: str, number: int) -> None:
    """In the one of our two processes that is left, which need know nothing of the job."""
    from .attempts import refuse

    loop, arguments, environ = Loop(), Arguments(), dict(os.environ)
    arguments.parse(words)
    request = resolve_request(words, arguments, environ)
    why = f"{victim} was killed by {signal_name(number)}, so the job was ended"
    killed = Killed(f"{why}. If nobody sent that, see dmesg for a lack of memory", 128 + number)
    loop.run(refuse(loop, killed, request, arguments, environ, _new_run(request, start_info)))
