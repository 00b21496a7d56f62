"""What costs too much, or disturbs too much, to take from a job that advances.

It only shapes reports: the stacks of silent ranks, and a few ranks' values, helpers and past calls.
"""

from __future__ import annotations

import signal
from collections.abc import Sequence
from functools import partial

from ..base import procfs, timings
from ..explain import mismatch, stacks
from ..model import (
    GONE,
    IDLE,
    WAITING,
    Helper,
    History,
    Inquiry,
    Inspection,
    Rank,
    Stack,
    torch_calls,
)
from ..process import children
from . import history, py_spy, script_text, syscalls, waits
from .probes import FRAMES, INSPECT, POLL, Probe, Probes

_STACK_SIGNAL = getattr(signal, "SIGRTMAX", 0) - 3  # as in probe/connection.py
_MOST_SPIED, _MOST_CHILDREN = 2, 32


async def add(probes: Probes, ranks: Sequence[Rank], inquiry: Inquiry) -> list[Rank]:
    live = {probes.by_pid[r.pid]: r for r in ranks if r.state != GONE and r.pid in probes.by_pid}
    silent = [probe for probe, rank in live.items() if not rank.condition.fresh]
    silent += [probe.worker for probe in live if probe.worker and probe.worker.owes_an_answer]
    asked = {
        probe: rank
        for probe, rank in live.items()
        if rank.number in inquiry.inspected and rank.condition.fresh
    }
    inspections = await _inspect(probes, asked)
    pasts = await _pasts(probes, asked) if inquiry.with_history else {}
    spied = await _stacks_of_the_silent(probes, silent, inquiry.ending)
    found = {}
    for probe, rank in live.items():
        past, issued_at = pasts.get(probe, (History(), ()))
        inspection, condition = inspections.get(probe), rank.condition
        condition = condition._replace(
            stack=spied.get(probe) or condition.stack,
            worker=stacks.childs_part(spied.get(probe.worker, ())) or condition.worker,
            issued_at=issued_at,
            inspection=inspection and inspection._replace(history=past),
        )
        found[rank.pid] = rank._replace(condition=condition)
    return [found.get(rank.pid, rank) for rank in ranks]


async def _inspect(probes: Probes, asked: dict[Probe, Rank]) -> dict[Probe, Inspection]:
    idle = [probe for probe, rank in asked.items() if rank.state == IDLE]
    below = {probe: probes.below(probe.pid)[:_MOST_CHILDREN] for probe in idle}
    questions = {child: POLL for each in below.values() for child in each}
    for probe in asked:
        probe.inspection, questions[probe] = None, INSPECT
    await probes.ask(questions, timings.RECORDER_ANSWERS)
    found = {}
    for probe in asked:
        if told := probe.inspection:
            processes = [_as_helper(each) for each in below.get(probe, ()) if each.channel.open]
            read = partial(_with_their_starts, told.helpers, asked[probe].condition.stack)
            threads = await probes.loop.within(timings.FILE_ANSWERS, read) or told.helpers
            found[probe] = told._replace(helpers=(*threads, *processes))
    return found


def _with_their_starts(threads: Sequence[Helper], main: Stack) -> list[Helper]:
    """The thread of torch's asynchronous save has no line of the user's."""
    return [
        each._replace(stack=each.stack + script_text.call_of("async_save", main))
        if any("/torch/distributed/checkpoint/" in frame.file for frame in each.stack)
        else each
        for each in threads
    ]


def _as_helper(child: Probe) -> Helper:
    pid, stack = child.pid, stacks.childs_part(child.answer.stack)
    return Helper(
        name=procfs.name_of(pid),
        stack=stack,
        pid=pid,
        wait=waits.wait_of(pid, syscalls.of(pid, pid), stack, {}).kind,
        is_forked=any(frame.file.endswith("/popen_fork.py") for frame in child.answer.stack),
    )


async def _pasts(probes: Probes, asked: dict[Probe, Rank]) -> dict[Probe, tuple[History, Stack]]:
    """Each waiting rank's past calls, and where it issued the one that is pending."""
    waiting = [p for p, rank in asked.items() if rank.state == WAITING and rank.record.is_whole]
    await probes.ask(dict.fromkeys(waiting, FRAMES), timings.HISTORY_ARRIVES)
    found = {}
    for probe in waiting:
        read, probe.pickles = partial(_past, probe, probe.pickles, asked[probe]), ()
        if past := await probes.loop.within(timings.FILE_ANSWERS, read):
            found[probe] = past
    return found


def _past(probe: Probe, pickles: tuple[str, ...], rank: Rank) -> tuple[History, Stack]:
    call, condition = mismatch.oldest_call(rank), rank.condition
    past, issued_at = history.read(pickles, probe.join.began if probe.join else 0, call)
    is_in_backward = condition.inside == torch_calls.BACKWARD
    is_in_the_call = is_in_backward or torch_calls.distributed_call(condition.stack)
    if not call or (call.backend != "nccl" and is_in_the_call):
        return past, ()
    if call.in_backward and not stacks.users_frame(issued_at):
        return past, () if is_in_backward else script_text.call_of("backward", condition.stack)
    return past, issued_at


async def _stacks_of_the_silent(
    probes: Probes, silent: Sequence[Probe], may_disturb: bool
) -> dict[Probe | None, Stack]:
    """faulthandler answers while the GIL is held, but its signal cuts a native sleep short."""
    loop, spied = probes.loop, {}
    for probe in silent[:_MOST_SPIED]:
        spied[probe] = await loop.in_thread(partial(py_spy.main_stack, probe.pid, may_disturb))
    rest = [probe for probe in silent if may_disturb and not spied.get(probe)]
    asked = [p for p in rest if p.channel.open and procfs.handles(p.pid, _STACK_SIGNAL)]
    for probe in asked:
        children.send_to_main_thread(probe.pid, _STACK_SIGNAL)
    children.send([probe.pid for probe in asked], signal.SIGCONT)
    if asked and await loop.wait_for(lambda: all(probe.dumped for probe in asked), timings.TICK):
        await loop.sleep(timings.LINE_COMPLETES)  # A dump comes a line at a time.
    return {probe: spied.get(probe) or probe.dumped for probe in silent}
