"""What costs too much, or disturbs too much, to take from a job that advances.

It only shapes reports: the stacks of silent ranks, and a few ranks' values, helpers and past calls.
"""

from __future__ import annotations

import signal
from collections.abc import Sequence
from functools import partial
from signal import SIGCONT

from ..base import procfs, timings
from ..base.types import Texts
from ..explain.mismatch import oldest_call
from ..explain.stacks import childs_part, users_frame
from ..model import (
    GONE,
    IDLE,
    WAITING,
    Helper,
    History,
    Inquiry,
    Inspection,
    Rank,
    Ranks,
    Stack,
)
from ..model.torch_calls import BACKWARD, distributed_call, passes
from ..process import children
from . import history, py_spy, script_text, syscalls, waits
from .probes import FRAMES, INSPECT, POLL, THREADS, Probe, Probes

_STACK_SIGNAL = getattr(signal, "SIGRTMAX", 0) - 3  # as in probe/connection.py
_MOST_SPIED = 2
_MOST_CHILDREN = 32


async def add(probes: Probes, ranks: Ranks, inquiry: Inquiry) -> list[Rank]:
    live = {probes.by_pid[r.pid]: r for r in ranks if r.state != GONE and r.pid in probes.by_pid}
    silent = [probe for probe, rank in live.items() if not rank.condition.fresh]
    silent += [probe.worker for probe in live if probe.worker and probe.worker.owes_an_answer]
    asked = {
        probe: rank
        for probe, rank in live.items()
        if (inquiry.with_threads or rank.number in inquiry.inspected) and rank.condition.fresh
    }
    inspections = await _inspect(probes, asked, THREADS if inquiry.with_threads else INSPECT)
    pasts = await _pasts(probes, asked) if inquiry.with_history else {}
    spied = await _stacks_of_the_silent(probes, silent, inquiry.ending)
    found = {}
    for probe, rank in live.items():
        past, issued_at = pasts.get(probe, (History(), ()))
        inspection = inspections.get(probe)
        found[rank.pid] = rank.but(
            stack=spied.get(probe) or rank.stack,
            worker=childs_part(spied.get(probe.worker, ())) or rank.condition.worker,
            issued_at=issued_at,
            inspection=inspection and inspection._replace(history=past),
        )
    return [found.get(rank.pid, rank) for rank in ranks]


async def _inspect(
    probes: Probes, asked: dict[Probe, Rank], question: bytes
) -> dict[Probe, Inspection]:
    idle = [probe for probe, rank in asked.items() if rank.state == IDLE]
    below = {probe: probes.below(probe.pid)[:_MOST_CHILDREN] for probe in idle}
    questions = {child: POLL for each in below.values() for child in each}
    for probe in asked:
        probe.inspection = None
        questions[probe] = question
    await probes.ask(questions, timings.RECORDER_ANSWERS)
    found = {}
    for probe in asked:
        if told := probe.inspection:
            processes = [_as_helper(each) for each in below.get(probe, ()) if each.channel.open]
            read = partial(_with_their_starts, told.helpers, asked[probe].stack)
            threads = await probes.loop.within(timings.FILE_ANSWERS, read) or told.helpers
            found[probe] = told._replace(helpers=(*threads, *processes))
    return found


def _with_their_starts(threads: Sequence[Helper], main: Stack) -> list[Helper]:
    """The thread of torch's asynchronous save has no line of the user's."""
    return [
        each._replace(stack=each.stack + script_text.call_of("async_save", main))
        if passes(each.stack, "/torch/distributed/checkpoint/")
        else each
        for each in threads
    ]


def _as_helper(child: Probe) -> Helper:
    pid = child.pid
    stack = childs_part(child.answer.stack)
    return Helper(
        name=procfs.name_of(pid),
        stack=stack,
        pid=pid,
        wait=waits.wait_of(pid, syscalls.of(pid, pid), stack, {}).kind,
        is_forked=passes(child.answer.stack, "/popen_fork.py:"),
    )


async def _pasts(probes: Probes, asked: dict[Probe, Rank]) -> dict[Probe, tuple[History, Stack]]:
    """Each waiting rank's past calls, and where it issued the one that is pending."""
    waiting = [p for p, rank in asked.items() if rank.state == WAITING and rank.record.is_whole]
    await probes.ask(dict.fromkeys(waiting, FRAMES), timings.HISTORY_ARRIVES)
    found = {}
    for probe in waiting:
        read = partial(_past, probe, probe.pickles, asked[probe])
        probe.pickles = ()
        if past := await probes.loop.within(timings.FILE_ANSWERS, read):
            found[probe] = past
    return found


def _past(probe: Probe, pickles: Texts, rank: Rank) -> tuple[History, Stack]:
    call = oldest_call(rank)
    past, issued_at = history.read(pickles, probe.join.began if probe.join else 0, call)
    is_in_backward = rank.inside == BACKWARD
    is_in_the_call = is_in_backward or distributed_call(rank.stack)
    if not call or (call.backend != "nccl" and is_in_the_call):
        return past, ()
    if call.in_backward and not users_frame(issued_at):
        return past, () if is_in_backward else script_text.call_of("backward", rank.stack)
    return past, issued_at


async def _stacks_of_the_silent(
    probes: Probes, silent: Sequence[Probe], may_disturb: bool
) -> dict[Probe | None, Stack]:
    """faulthandler answers while the GIL is held, but its signal cuts a native sleep short."""
    loop = probes.loop
    spied = {}
    for probe in silent[:_MOST_SPIED]:
        for main in (await loop.in_thread(partial(py_spy.threads, probe.pid, may_disturb)))[:1]:
            spied[probe] = main.stack if users_frame(main.stack) else ()
    rest = [probe for probe in silent if may_disturb and not spied.get(probe)]
    asked = [p for p in rest if p.channel.open and procfs.handles(p.pid, _STACK_SIGNAL)]
    for probe in asked:
        children.send_to_main_thread(probe.pid, _STACK_SIGNAL)
    children.send([probe.pid for probe in asked], SIGCONT)
    if asked and await loop.wait_for(lambda: all(probe.dumped for probe in asked), timings.TICK):
        await loop.sleep(timings.LINE_COMPLETES)  # A dump comes a line at a time.
    return {probe: spied.get(probe) or probe.dumped for probe in silent}
