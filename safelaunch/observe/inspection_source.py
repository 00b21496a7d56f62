"""What costs too much, or disturbs too much, to take from a job that advances.

It only shapes reports: the stacks of silent ranks, and a few ranks' values, helpers and past calls.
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

_STACK_SIGNAL = getattr(signal, "SIGRTMAX", 0) - 3  # as in probe/connection.py
_MOST_SPIED = 2
_MOST_CHILDREN = 32


def with_lines(rank: Rank, log: LineLog | None, inquiry: DetailRequest) -> Rank:
    """Add the lines that a rank has run, or only their digest, as the inquiry asks."""
    is_wanted = rank.number in inquiry.with_lines
    lines = log.read() if log and (is_wanted or inquiry.with_digests) else None
    if not lines:
        return rank
    return rank.with_details(lines_digest=digest_of(lines), lines=lines if is_wanted else None)


async def add(probes: Probes, ranks: Sequence[Rank], inquiry: DetailRequest) -> list[Rank]:
    """Return the ranks with their values, helpers and past calls, as the inquiry asks."""
    live = {probes.by_pid[r.pid]: r for r in ranks if r.state != GONE and r.pid in probes.by_pid}
    asked = {
        probe: rank
        for probe, rank in live.items()
        if (inquiry.with_threads or rank.number in inquiry.inspected) and rank.condition.fresh
    }
    inspections = await _inspect(probes, asked, inquiry)
    workers = {probe: _awaited_worker(probes, probe, inspections.get(probe)) for probe in live}
    retries = await _retries_of(probes, [workers[probe] for probe in inspections])
    pasts = await _pasts(
        probes, {p: r for p, r in asked.items() if r.number in inquiry.with_history}
    )
    silent = [probe for probe, rank in live.items() if not rank.condition.fresh]
    silent += [worker for worker in workers.values() if worker and worker.owes_an_answer]
    spied = await _stacks_of_the_silent(probes, silent, inquiry.ending)
    found = {}
    for probe, rank in live.items():
        past, issued_at = pasts.get(probe, (History(), ()))
        worker = workers[probe]
        if inspection := inspections.get(probe):
            retried = inspection.retried or retries.get(worker)
            inspection = inspection._replace(history=past, retried=retried)
        found[rank.pid] = rank.with_condition(stack=spied.get(probe) or rank.stack).with_details(
            worker=frames_after_fork(spied.get(worker) or worker.answer.stack) if worker else (),
            issued_at=issued_at,
            inspection=inspection,
        )
    return [found.get(rank.pid, rank) for rank in ranks]


def _awaited_worker(probes: Probes, rank: Probe, inspection: Inspection | None) -> Probe | None:
    """Return the DataLoader worker whose batch a rank waits for, or else any that is busy."""
    return (inspection and probes.by_pid.get(inspection.awaited_worker)) or rank.worker


async def _retries_of(
    probes: Probes, workers: Sequence[Probe | None]
) -> dict[Probe | None, Error | None]:
    """Return the exception that each of those workers keeps catching, if it does."""
    asked = list(filter(None, workers))
    for worker in asked:
        worker.inspection = None
    await probes.ask(dict.fromkeys(asked, ASK_VALUES_WHILE_BUSY), timings.INSPECTION_ANSWERS)
    return {worker: worker.inspection.retried for worker in asked if worker.inspection}


async def _inspect(
    probes: Probes, asked: dict[Probe, Rank], inquiry: DetailRequest
) -> dict[Probe, Inspection]:
    idle = [p for p, rank in asked.items() if rank.state == IDLE or rank.details.main_is_idle]
    below = {probe: probes.below(probe.pid)[:_MOST_CHILDREN] for probe in idle}
    questions = {child: ASK_PROGRESS for each in below.values() for child in each}
    for probe, rank in asked.items():
        probe.inspection = None
        if rank.number not in inquiry.inspected:
            questions[probe] = ASK_THREADS
        else:
            questions[probe] = (
                ASK_VALUES if rank.state in (WAITING, IDLE) else ASK_VALUES_WHILE_BUSY
            )
    await probes.ask(questions, timings.INSPECTION_ANSWERS)
    found = {}
    for probe in asked:
        if told := probe.inspection:
            processes = [_as_helper(each) for each in below.get(probe, ()) if each.channel.open]
            found[probe] = told._replace(helpers=(*told.helpers, *processes))
    return found


def _as_helper(child: Probe) -> Helper:
    pid = child.pid
    stack = frames_after_fork(child.answer.stack)
    return Helper(
        name=procfs.name_of(pid),
        stack=stack,
        pid=pid,
        wait=wait_kinds.wait_of(pid, syscalls.of(pid, pid), stack, {}).kind,
        is_forked=has_frame_matching(child.answer.stack, "/popen_fork.py:"),
    )


async def _pasts(probes: Probes, asked: dict[Probe, Rank]) -> dict[Probe, tuple[History, Stack]]:
    """Each waiting rank's past calls, and where it issued the one that is pending."""
    waiting = [p for p, rank in asked.items() if rank.state == WAITING and rank.record.is_whole]
    await probes.ask(dict.fromkeys(waiting, ASK_RECORDER_FRAMES), timings.HISTORY_ARRIVES)
    found = {}
    for probe in waiting:
        read = partial(_past, probe, probe.pickles, asked[probe])
        probe.pickles = ()
        if past := await probes.loop.within(timings.FILE_ANSWERS, read):
            found[probe] = past
    return found


def _past(probe: Probe, pickles: tuple[str, ...], rank: Rank) -> tuple[History, Stack]:
    call = rank.oldest_call
    past, issued_at = history.read(pickles, probe.join.began if probe.join else 0, call)
    is_in_the_call = rank.inside == BACKWARD or distributed_call(rank.stack)
    if not call or (call.backend != "nccl" and is_in_the_call):
        return past, ()
    return past, () if call.in_backward and not innermost_user_frame(issued_at) else issued_at


async def _stacks_of_the_silent(
    probes: Probes, silent: Sequence[Probe], may_disturb: bool
) -> dict[Probe | None, Stack]:
    """faulthandler answers while the GIL is held, but its signal cuts a native sleep short."""
    loop = probes.loop
    spied = {}
    for probe in silent[:_MOST_SPIED]:
        for main in (await loop.in_thread(partial(py_spy.threads, probe.pid, may_disturb)))[:1]:
            spied[probe] = main.stack if innermost_user_frame(main.stack) else ()
    rest = [probe for probe in silent if may_disturb and not spied.get(probe)]
    asked = [p for p in rest if p.channel.open and procfs.handles(p.pid, _STACK_SIGNAL)]
    for probe in asked:
        children.send_to_main_thread(probe.pid, _STACK_SIGNAL)
    children.send([probe.pid for probe in asked], signal.SIGCONT)
    if asked and await loop.wait_for(lambda: all(probe.dumped for probe in asked), timings.TICK):
        await loop.sleep(timings.LINE_COMPLETES)  # A dump comes a line at a time.
    return {probe: spied.get(probe) or probe.dumped for probe in silent}
