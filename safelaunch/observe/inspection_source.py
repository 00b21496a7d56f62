"""Make an inspection: the detailed reading of ranks that is made only for a report.

It covers what costs too much, or disturbs too much, to read at every sample of a healthy job: a few
ranks' variables, other threads, child processes and past collectives, and the stacks of "silent"
processes. A process is silent if its probe (safelaunch's code inside it) does not answer, as when
another thread holds the GIL. None of this has any part in whether a job is ended.

`Observer.describe` calls this module, with a `DetailRequest` that says what is wanted.
"""

from __future__ import annotations

import signal
from collections.abc import Sequence
from functools import partial

from ..base import procfs, timings
from ..model import (
    GONE,
    IDLE,
    WAITING,
    DetailRequest,
    Error,
    Helper,
    History,
    Inspection,
    Rank,
    Stack,
)
from ..model.stacks import frames_after_fork, innermost_user_frame
from ..model.torch_calls import BACKWARD, distributed_call, has_frame_matching
from ..process import children
from . import history, py_spy, syscalls, wait_kinds
from .line_log import LineLog, digest_of
from .probes import (
    ASK_PROGRESS,
    ASK_RECORDER_FRAMES,
    ASK_THREADS,
    ASK_VALUES,
    ASK_VALUES_WHILE_BUSY,
    Probe,
    Probes,
)

# The signal on which faulthandler dumps a stack. It must match the one in probe/connection.py.
_STACK_SIGNAL = getattr(signal, "SIGRTMAX", 0) - 3
_MOST_READ_BY_PY_SPY = 2  # processes, in one inspection
_MOST_CHILDREN = 32  # processes that are listed below each idle rank


def with_lines(rank: Rank, log: LineLog | None, request: DetailRequest) -> Rank:
    """Return the rank with the lines that it has run, or only their digest, as requested."""
    wants_lines = rank.number in request.with_lines
    if not log or not (wants_lines or request.with_digests):
        return rank
    lines = log.read()
    if not lines:
        return rank
    return rank.with_details(lines_digest=digest_of(lines), lines=lines if wants_lines else None)


async def with_inspections(
    probes: Probes, ranks: Sequence[Rank], request: DetailRequest
) -> list[Rank]:
    """Return the ranks with their variables, helpers and past calls, as requested.

    Whatever the request, this also tries to get the stacks of silent ranks and DataLoader workers.
    """
    live = {
        probes.by_pid[rank.pid]: rank
        for rank in ranks
        if rank.state != GONE and rank.pid in probes.by_pid
    }
    asked = {
        probe: rank
        for probe, rank in live.items()
        if (request.with_threads or rank.number in request.inspected) and rank.condition.fresh
    }
    inspections = await _inspect(probes, asked, request)
    workers = {probe: _awaited_worker(probes, probe, inspections.get(probe)) for probe in live}
    retried_by_worker = await _retried_errors(probes, [workers[probe] for probe in inspections])
    histories = await _read_histories(
        probes,
        {probe: rank for probe, rank in asked.items() if rank.number in request.with_history},
    )
    silent = [probe for probe, rank in live.items() if not rank.condition.fresh]
    silent += [worker for worker in workers.values() if worker and worker.has_open_question]
    silent_stacks = await _read_silent_stacks(probes, silent, may_disturb=request.ending)

    detailed_by_pid = {}
    for probe, rank in live.items():
        past_calls, issued_at = histories.get(probe, (History(), ()))
        worker = workers[probe]
        worker_stack: Stack = ()
        if worker:
            worker_stack = frames_after_fork(silent_stacks.get(worker) or worker.answer.stack)
        inspection = inspections.get(probe)
        if inspection:
            retried_in_worker = retried_by_worker.get(worker) if worker else None
            retried = inspection.retried or retried_in_worker
            inspection = inspection._replace(history=past_calls, retried=retried)
        with_stack = rank.with_condition(stack=silent_stacks.get(probe) or rank.stack)
        detailed_by_pid[rank.pid] = with_stack.with_details(
            worker=worker_stack, issued_at=issued_at, inspection=inspection
        )
    return [detailed_by_pid.get(rank.pid, rank) for rank in ranks]


def _awaited_worker(probes: Probes, probe: Probe, inspection: Inspection | None) -> Probe | None:
    """Return the DataLoader worker whose batch a rank waits for, or else any that is busy."""
    if inspection and inspection.awaited_worker in probes.by_pid:
        return probes.by_pid[inspection.awaited_worker]
    return probe.busy_worker


async def _retried_errors(
    probes: Probes, workers: Sequence[Probe | None]
) -> dict[Probe, Error | None]:
    """Return the exception that each of those workers keeps catching, if it does."""
    asked = [worker for worker in workers if worker]
    for worker in asked:
        worker.inspection = None
    await probes.ask(dict.fromkeys(asked, ASK_VALUES_WHILE_BUSY), timings.INSPECTION_ANSWERS)
    return {worker: worker.inspection.retried for worker in asked if worker.inspection}


async def _inspect(
    probes: Probes, asked: dict[Probe, Rank], request: DetailRequest
) -> dict[Probe, Inspection]:
    """Ask those ranks for an inspection, and return the ones that arrive in time.

    If a rank's main thread is idle, the Python processes below it are added to its helpers.
    """
    children_of = {
        probe: probes.below(probe.pid)[:_MOST_CHILDREN]
        for probe, rank in asked.items()
        if rank.state == IDLE or rank.details.main_is_idle
    }
    questions = {child: ASK_PROGRESS for below in children_of.values() for child in below}
    for probe, rank in asked.items():
        probe.inspection = None
        if rank.number not in request.inspected:
            questions[probe] = ASK_THREADS
        elif rank.state in (WAITING, IDLE):
            questions[probe] = ASK_VALUES
        else:
            questions[probe] = ASK_VALUES_WHILE_BUSY
    await probes.ask(questions, timings.INSPECTION_ANSWERS)

    inspections = {}
    for probe in asked:
        if inspection := probe.inspection:
            below = children_of.get(probe, ())
            processes = [_as_helper(child) for child in below if child.is_connected]
            inspections[probe] = inspection._replace(helpers=(*inspection.helpers, *processes))
    return inspections


def _as_helper(child: Probe) -> Helper:
    """Return a description of a process below a rank."""
    pid = child.pid
    stack = frames_after_fork(child.answer.stack)
    return Helper(
        name=procfs.name_of(pid),
        stack=stack,
        pid=pid,
        wait=wait_kinds.wait_of(pid, syscalls.of(pid, pid), stack, connections={}).kind,
        is_forked=has_frame_matching(child.answer.stack, "/popen_fork.py:"),
    )


async def _read_histories(
    probes: Probes, asked: dict[Probe, Rank]
) -> dict[Probe, tuple[History, Stack]]:
    """Return each waiting rank's past calls, and where it issued the call that is pending."""
    waiting = [
        probe for probe, rank in asked.items() if rank.state == WAITING and rank.record.is_whole
    ]
    await probes.ask(dict.fromkeys(waiting, ASK_RECORDER_FRAMES), timings.HISTORY_ARRIVES)
    histories = {}
    for probe in waiting:
        parse = partial(_parse_history, probe, probe.pickles, asked[probe])
        probe.pickles = ()
        if result := await probes.loop.within(timings.FILE_ANSWERS, parse):
            histories[probe] = result
    return histories


def _parse_history(probe: Probe, pickles: tuple[str, ...], rank: Rank) -> tuple[History, Stack]:
    """Return a rank's past calls, and where it issued its pending call if that adds anything."""
    call = rank.oldest_call
    past_calls, issued_at = history.read(pickles, probe.joined_ns, call)
    if not call:
        return past_calls, ()
    is_still_in_the_call = rank.inside == BACKWARD or distributed_call(rank.stack)
    if call.backend != "nccl" and is_still_in_the_call:
        return past_calls, ()  # The rank's present stack shows the place already.
    if call.in_backward and not innermost_user_frame(issued_at):
        return past_calls, ()  # A thread of autograd's issued it, from none of the user's lines.
    return past_calls, issued_at


async def _read_silent_stacks(
    probes: Probes, silent: Sequence[Probe], may_disturb: bool
) -> dict[Probe, Stack]:
    """Return the main thread's stack for each process whose probe does not answer, where possible.

    py-spy is tried on the first few. The rest are sent the stack signal, but only if `may_disturb`:
    faulthandler answers even while the GIL is held, but its signal cuts a native sleep short.
    """
    by_py_spy = {}
    for probe in silent[:_MOST_READ_BY_PY_SPY]:
        threads = await probes.loop.in_thread(partial(py_spy.threads, probe.pid, may_disturb))
        if threads:
            main_stack = threads[0].stack
            by_py_spy[probe] = main_stack if innermost_user_frame(main_stack) else ()
    if may_disturb:
        await _signal_for_stacks(probes, [probe for probe in silent if not by_py_spy.get(probe)])
    return {probe: by_py_spy.get(probe) or probe.dumped_stack for probe in silent}


async def _signal_for_stacks(probes: Probes, silent: Sequence[Probe]) -> None:
    """Have faulthandler dump the main stack of each process, and wait briefly for the dumps."""
    # The signal would kill a process that has no handler for it.
    asked = [
        probe for probe in silent if probe.is_connected and procfs.handles(probe.pid, _STACK_SIGNAL)
    ]
    if not asked:
        return
    for probe in asked:
        children.send_to_main_thread(probe.pid, _STACK_SIGNAL)
    children.send([probe.pid for probe in asked], signal.SIGCONT)  # in case they are suspended
    if await probes.loop.wait_for(lambda: all(probe.dumped_stack for probe in asked), timings.TICK):
        await probes.loop.sleep(timings.LINE_COMPLETES)  # A dump arrives a line at a time.
