"""The supervisor's process, from the command line to the start of each attempt.

The supervisor is the safelaunch process that starts and watches ranks. main.py forks it from the
guard, its parent, which relays signals to it and cleans up if it is killed. An attempt is one start
of the ranks; --restarts allows more than one. The preflight is a quick check of the machine.

This is the only module that runs the event loop, and `_run_attempts` is the loop's main task. Some
imports are inside functions, so that the ranks can start before those modules are loaded.

The starter spawns the processes of an attempt.
"""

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
from ..plan.resolve import planned_for_site, resolve_request
from ..process import children
from ..process.children import job_pids, kill_all
from ..process.signals import Signals
from ..starters import starter_for
from .dry_run import describe

_ONLY_LINUX = (
    "this system is not Linux, so stalls are not detected; exits and signals are still handled"
)
_FOREIGN_PROC = (
    "/proc belongs to another pid namespace, so stalls are not detected; exits and signals are "
    "still handled. Mount a /proc for this namespace, as with unshare --mount-proc"
)
_MAX_JOB_ID_LENGTH = 40  # characters of the scheduler's job id that go into a run's id


def run(words: list[str], start_info: StartInfo, from_guard: int) -> int:
    """Do all that the command line asks, clean up, and return the exit code.

    `from_guard` is the descriptor of the pipe over which the guard relays signals.
    """
    loop = Loop()
    arguments = Arguments()
    request = None
    code = REFUSED
    signals = Signals(loop, from_guard, on_orphaned=partial(_on_guard_killed, words, start_info))
    environ = dict(os.environ)

    def unless_stopped(call: Callable[[], T]) -> T | None:
        """Make a call in a thread. Return its result, or None if a stop signal comes first.

        A hung mount, scheduler or DNS may block the call, and a signal must still end the wait.
        """
        return loop.run(loop.within(inf, call, unless=signals.is_stopping))

    try:
        arguments.parse(words)
        if arguments.asks:
            code = console.show(_requested_text(arguments))
        else:
            request = unless_stopped(lambda: resolve_request(words, arguments, environ))
            if not request:
                code = 128 + signals.stopping
            elif request.settings.dry_run:
                text = unless_stopped(partial(describe, request))
                code = console.show(text) if text else 128 + signals.stopping
            else:
                children.allow_many_files()
                new_run = _new_run(request, start_info)
                code = loop.run(_run_attempts(loop, request, signals, new_run))
    except Refusal as refusal:
        from .attempts import refuse

        code = loop.run(refuse(loop, refusal, request, arguments, environ))
    except Exception as error:
        if getattr(error, "errno", 0) == errno.EMFILE:
            say("there are too few file descriptors for these ranks; raise `ulimit -n`")
        else:
            report_internal_error(error, "the job could not be started")
    has_succeeded = not code
    # The processes that a successful job has left behind keep running.
    kill_all(spared=frozenset(job_pids() if has_succeeded else ()))
    debug_log.log("exiting with code %d", code)
    debug_log.flush()
    loop.run(_flush_output(loop, signals, has_succeeded))
    return code


def _requested_text(arguments: Arguments) -> str:
    """Return the completion script, the help or the version, whichever was asked for."""
    if arguments.asks == "completion":
        return completion(arguments.shell)
    if arguments.asks == "help":
        return help_text()
    return f"safelaunch {__version__}"


def _new_run(request: Request, start_info: StartInfo) -> Run:
    """Return a run that is named after its start time, the scheduler's job and the guard's pid."""
    job_id = re.sub(r"[^\w.]", "", request.job_id)[:_MAX_JOB_ID_LENGTH]
    date = time.strftime("%Y%m%d-%H%M%S", time.localtime(start_info.time))
    name = f"{date}-job{job_id}-{start_info.pid}" if job_id else f"{date}-{start_info.pid}"
    return Run(
        name, folder=os.path.join(RUNS, name), started=start_info.time, supervisor=os.getpid()
    )


async def _run_attempts(loop: Loop, request: Request, signals: Signals, run: Run) -> int:
    """Prepare the job, and run one attempt after another until one gives an exit code.

    This is the main task. For each attempt it waits for the endpoint at which the ranks will meet,
    starts them, and waits for their supervision to end.
    """
    site = request.site
    if not request.has_peers:  # Otherwise the supervisors have yet to agree on the run folder.
        _configure_log(request, request.settings.run_dir or run.folder)
    if site.guessed_local_tasks or (site.guessed_nodes and site.nodes > 1):
        request = await _with_node_layout(loop, request, signals.is_stopping)
    if request.is_first_supervisor:
        _print_announcement(request)
    request, env_fixes = await _preflight(loop, request, signals.is_stopping)
    run = run._replace(env_fixes=env_fixes)
    attempts = None
    while True:
        starter_class = starter_for(request.plan)
        starter = starter_class(loop, request)
        link = None
        endpoint = None
        try:
            if request.has_peers:
                from ..link.link import Link
                from ..link.negotiation import open_and_negotiate

                link = Link(loop, request, signals.from_leader)
                run = run._replace(agreed_id="")
                run, endpoint = await open_and_negotiate(link, run, signals.is_stopping)
            if not endpoint:
                endpoint = await loop.in_thread(partial(starter.find_endpoint, request))
            if signals.stopping:
                return 128 + signals.stopping
            this_run = _run_for_attempt(run, request, endpoint)
            _configure_log(request, this_run.folder)
            _log_start(request, this_run)
            await starter.start(this_run)
            if request.is_first_supervisor and request.settings.show_ranks and not this_run.attempt:
                say(f"the ranks that are not shown write to {this_run.folder}/rankN.log")
            # Now that the ranks are starting, load all the rest. It is loaded in one go because
            # the package may be upgraded or deleted while the job runs.
            from .attempts import Attempts

            attempts = attempts or Attempts(loop, signals)
            outcome = await attempts.watch(starter, link, this_run)
        finally:
            starter.close()
            await starter.logs.files.flush(loop, signals.is_stopping())
            if link:
                await link.close()
        if isinstance(outcome, int):
            return outcome
        request = outcome


def _print_announcement(request: Request) -> None:
    """Print what is about to be started, and any notes on the options or on this system."""
    notes = [*request.arguments.notes, *request.plan.notes]
    if not procfs.AVAILABLE:
        notes.append(_FOREIGN_PROC if procfs.IS_FOREIGN else _ONLY_LINUX)
    for line in (announce(request), *notes):
        say(line)


def _configure_log(request: Request, folder: str) -> None:
    """Give this supervisor a debug log of its own, since appends from several nodes can be lost."""
    number = request.plan.supervisor or request.plan.node
    is_leader = not number and request.plan.started_by is not StartedBy.OUR_SRUN
    name = "safelaunch.log" if is_leader else f"safelaunch-{number}.log"
    debug_log.configure(folder, name, request.settings.debug)


def _log_start(request: Request, run: Run) -> None:
    """Write an attempt's plan and options to the debug log, without values that may be secret."""
    host = request.machine.host
    debug_log.log("safelaunch %s on %s, pid %d", __version__, host, os.getppid())
    debug_log.log("attempt %d: %s", run.attempt, announce(request))
    if run.endpoint.port:
        debug_log.log("the ranks meet at %s:%d", run.endpoint.address, run.endpoint.port)
    for name, given in request.settings.given.items():
        value = "(hidden)" if given.option in ("env", "notify") else given.text
        debug_log.log("option %s = %s, from %s", name, value, given.origin)


async def _with_node_layout(loop: Loop, request: Request, is_stopping: Callback) -> Request:
    """Wait for the supervisors to find which node each is on. Plan again if we guessed wrong."""
    from ..link import node_layout

    site = await node_layout.discover(loop, request, is_stopping)
    return request if site == request.site else planned_for_site(request, site)


async def _preflight(
    loop: Loop, request: Request, is_stopping: Callback
) -> tuple[Request, dict[str, str]]:
    """Wait for the preflight. Return the request, and the variables that the ranks need to work.

    If some nodes fail it, and --restarts is set and enough nodes remain, the request leaves those
    nodes out. Otherwise the `Refusal` is raised.
    """
    try:
        return request, await loop.in_thread(lambda: preflight.run(request, is_stopping))
    except Refusal as refusal:
        may_go_on = request.settings.restarts and set(refusal.hosts) & set(request.site.hosts)
        on_other_nodes = spares.replan_without(request, refusal.hosts) if may_go_on else None
        if not on_other_nodes:
            raise
        say(f"{refusal.problem}; going on without {', '.join(refusal.hosts)}")
        return await _preflight(loop, on_other_nodes, is_stopping)
    except Exception as error:
        report_internal_error(error, "the job starts without its preflight")
        return request, {}


def _run_for_attempt(run: Run, request: Request, endpoint: Endpoint) -> Run:
    """Return the run with the id, folder, attempt number, probe socket and endpoint to use now."""
    leaders_id = run.agreed_id
    attempt = request.plan.attempt
    if request.plan.started_by is StartedBy.OUR_SRUN:
        # The safelaunch that has started us through srun names the run, and counts the restarts.
        leaders_id = leaders_id or request.environ["SAFELAUNCH_RUN_ID"]
        attempt = int(request.environ["SAFELAUNCH_RESTART_COUNT"])
    socket = f"{SOCKET_PREFIX}{os.getuid()}-{os.urandom(8).hex()}" if procfs.AVAILABLE else ""
    return run._replace(
        id=leaders_id or request.common_id or run.id,
        folder=request.settings.run_dir or os.path.join(RUNS, leaders_id or run.id),
        attempt=attempt,
        socket=socket,
        endpoint=endpoint,
    )


async def _flush_output(loop: Loop, signals: Signals, has_succeeded: bool) -> None:
    """Before exiting, wait for our buffered output to be read, for as long as its reader reads.

    A reader that has stopped is given up on, with one exception. The output of a successful job's
    ranks is waited for without limit, as the script itself would wait, until a stop signal comes.
    """
    streams = (console.stdout, console.stderr)

    def unread() -> int:
        return sum(len(stream.backlog) for stream in streams)

    while unread_before := unread():
        seconds = timings.TICK if signals.stopping else timings.SLOW_READER
        has_read_some = await loop.wait_for(lambda: unread() < unread_before, seconds)
        holds_ranks_output = any(stream.backlog and stream.has_ranks_output for stream in streams)
        must_keep_waiting = has_succeeded and holds_ranks_output and not signals.stopping
        if not has_read_some and not must_keep_waiting:
            return


def _on_guard_killed(words: list[str], start_info: StartInfo) -> None:
    """Kill all processes below this one at once, report that the guard was killed, and exit."""
    try:
        kill_all()
        report_kill(words, start_info, "safelaunch", signal.SIGKILL)
    finally:
        os._exit(128 + signal.SIGKILL)


def report_kill(words: list[str], start_info: StartInfo, victim: str, number: int) -> None:
    """Report that the guard or the supervisor was killed by the signal `number`.

    This runs in whichever of the two has survived. The guard knows nothing of the job, so the
    command line is parsed again. `victim` is what the message calls the process that was killed.
    """
    from .attempts import refuse

    loop = Loop()
    arguments = Arguments()
    environ = dict(os.environ)
    arguments.parse(words)
    request = resolve_request(words, arguments, environ)
    killed = Killed(
        f"{victim} was killed by {signal_name(number)}, so the job was ended. "
        "If nobody sent that signal, check dmesg for an out-of-memory kill",
        128 + number,
    )
    loop.run(refuse(loop, killed, request, arguments, environ, _new_run(request, start_info)))
