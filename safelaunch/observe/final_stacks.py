"""Stacks that cost too much, or disturb too much, to take from a job that is to go on."""

from __future__ import annotations

import itertools
import json
import re
import signal
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ..base import blocking, procfs, timings
from ..judge import history, mismatch, recorder, stacks
from ..model import GONE, IDLE, STOPPED, WAITING, Call, Frame, Inquiry, Rank, Stack
from ..process import children
from . import script_text, witnesses
from .probes import FRAMES, Probe, Probes

_STACK_SIGNAL = getattr(signal, "SIGRTMAX", 0) - 3  # as in probe/connection.py
_NOT_THE_JOBS = "^<native|/safelaunch/probe/"
_MOST_ASKED, _MOST_SIDES = 2, 4  # on each node


async def gather(
    probes: Probes, ranks: Sequence[Rank], inquiry: Inquiry
) -> dict[int, dict[str, Any]]:
    """By pid, the fields that can be added to each rank's `Observation`."""
    live = {probes.by_pid[r.pid]: r for r in ranks if r.state != GONE and r.pid in probes.by_pid}
    silent = [probe for probe, rank in live.items() if not rank.condition.fresh]
    silent += [probe.worker for probe in live if probe.worker and probe.worker.owes_an_answer]
    spied: dict[Probe | None, Stack] = {}
    for probe in silent[:_MOST_ASKED]:
        spied[probe] = await probes.loop.in_thread(partial(_spy, probe.pid, native=inquiry.ending))
    still = {p: r for p, r in live.items() if r.state in (WAITING, IDLE) and r.condition.fresh}
    asked = {probe: rank for probe, rank in still.items() if rank.number in inquiry.witnesses}
    issued_at = await _issuers(probes, live, inquiry) if inquiry.with_history else {}
    inspections = await witnesses.inspect(probes, asked)
    for probe in live:
        probe.pickles = []
    if inquiry.ending:
        await _signal_for_stacks(probes, [probe for probe in silent if not spied.get(probe)])
    spied.update({probe: spied.get(probe) or probe.dumped for probe in silent})
    return {
        rank.pid: {
            "final_stack": spied.get(probe, ()),
            "worker": stacks.workers_part(spied.get(probe.worker, ())) or rank.condition.worker,
            "issued_at": issued_at.get(probe, ()),
            "inspection": inspections.get(probe),
        }
        for probe, rank in live.items()
    }


async def _issuers(probes: Probes, live: dict[Probe, Rank], inquiry: Inquiry) -> dict[Probe, Stack]:
    """Where the pending calls were issued. The dump is slow, so one rank answers for its like."""
    sides: dict[object, list[Probe]] = {}
    culprits, firsts = inquiry.culprits, inquiry.witnesses[::2]

    def order(probe: Probe) -> tuple[bool, bool]:
        return live[probe].number not in culprits, live[probe].number not in firsts

    for probe in sorted(live, key=order):
        rank = live[probe]
        if (call := mismatch.oldest_call(rank)) and _is_past(rank, call):
            blamed = rank.number in culprits
            sides.setdefault((call[:5], rank.condition.stack, blamed), []).append(probe)
    asked = list(sides.values())[:_MOST_SIDES]
    compared = [p for p, rank in live.items() if rank.number in firsts and rank.state == WAITING]
    dumping = {*(side[0] for side in asked), *(p for p in compared if live[p].record)}
    await probes.ask(dumping, FRAMES, timings.HISTORY_ARRIVES)
    found: dict[Probe, Stack] = {}
    for side in asked:
        read = partial(_issued_at, side[0], live[side[0]])
        found |= dict.fromkeys(side, await probes.loop.within(timings.FILE_ANSWERS, read) or ())
    return found


def _is_past(rank: Rank, call: Call) -> bool:
    """Its stack does not show where it issued that call."""
    condition = rank.condition
    in_call = stacks.distributed_call(condition.stack) or condition.inside == stacks.BACKWARD
    return rank.state != STOPPED and (call.backend == "nccl" or not in_call)


async def _signal_for_stacks(probes: Probes, silent: Sequence[Probe]) -> None:
    """faulthandler answers while the GIL is held, but its signal cuts a native sleep short."""
    asked = [p for p in silent if p.channel.open and procfs.handles(p.pid, _STACK_SIGNAL)]
    for probe in asked:
        children.send_to_main_thread(probe.pid, _STACK_SIGNAL)
    children.send([probe.pid for probe in asked], signal.SIGCONT)
    if asked and await probes.loop.wait_for(lambda: all(p.dumped for p in asked), timings.TICK):
        await probes.loop.sleep(timings.LINE_COMPLETES)  # A dump comes a line at a time.


def _spy(pid: int, native: bool) -> Stack:
    """By py-spy, if it is installed and ptrace is allowed."""
    native &= procfs.stat(pid).status not in ("T", "D")  # Native unwinding has to stop it.
    argv = ["py-spy", "dump", "--json", "--full-filenames", "--pid", str(pid)]
    try:
        argv.append("--native" if native else "--nonblocking")
        threads = json.loads(blocking.ask(argv, timings.STACKS_ARRIVE))
        main = [thread for thread in threads if thread.get("os_thread_id") == pid] or threads[-1:]
        frames = tuple(map(_spied_frame, main[0]["frames"]))
    except (ValueError, LookupError, TypeError, AttributeError):
        return ()
    # Of the native frames, only those above Python's tell what it waits for.
    native_frames = tuple(itertools.takewhile(lambda f: f.file.startswith("<native"), frames))
    python_frames = tuple(frame for frame in frames if not re.search(_NOT_THE_JOBS, frame.file))
    return native_frames + python_frames if stacks.users_frame(python_frames) else ()


def _spied_frame(frame: dict[str, Any]) -> Frame:
    module = frame["module"]
    file = f"<native {module.rpartition('/')[2]}>" if module else frame["filename"]
    return Frame(str(file), int(frame["line"]), str(frame["name"]))


def _issued_at(probe: Probe, rank: Rank) -> Stack:
    call = mismatch.oldest_call(rank)
    assert call
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        for entry in recorder.unpickled(probe.pickles):
            is_it = entry["profiling_name"].startswith(call.backend) and not entry["retired"]
            if is_it and entry["record_id"] == call.record and entry.get("frames"):
                stack = history.stack_of(entry)
                if stacks.users_frame(stack) or not call.in_backward:
                    return stack
    has_gone_on = call.in_backward and rank.condition.inside != stacks.BACKWARD
    return script_text.backward_call(rank.condition.stack) if has_gone_on else ()
