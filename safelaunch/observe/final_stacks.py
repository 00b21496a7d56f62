"""Stacks that cost too much, or disturb too much, to take from a job that is to go on."""

from __future__ import annotations

import io
import itertools
import json
import pickle
import re
import signal
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NoReturn

from ..base import blocking, procfs, timings
from ..judge import stacks
from ..model import GONE, STOPPED, Frame, Rank, Stack
from ..process import children
from .probes import FRAMES, Probe, Probes

_STACK_SIGNAL = getattr(signal, "SIGRTMAX", 0) - 3  # as in probe/connection.py
_NOT_THE_JOBS = "^<native|/safelaunch/probe/"
_MOST_ASKED = 2  # on each node


async def gather(
    probes: Probes, ranks: Sequence[Rank], culprits: Collection[int], is_ending: bool
) -> dict[int, dict[str, Any]]:
    """By pid, the fields that can be added to each rank's `Observation`."""
    live = {probes.by_pid[r.pid]: r for r in ranks if r.state != GONE and r.pid in probes.by_pid}
    silent = [probe for probe, rank in live.items() if not rank.condition.fresh]
    silent += [probe.worker for probe in live if probe.worker and probe.worker.owes_an_answer]
    spied: dict[Probe | None, Stack] = {}
    for probe in silent[:_MOST_ASKED]:
        spied[probe] = await probes.loop.in_thread(partial(_spy, probe.pid, native=is_ending))
    issuers = [p for p, rank in live.items() if rank.number in culprits and _is_past_its_call(rank)]
    if is_ending:
        await probes.ask(issuers[:_MOST_ASKED], FRAMES, timings.STACKS_ARRIVE)
        await _signal_for_stacks(probes, [probe for probe in silent if not spied.get(probe)])
    spied.update({probe: spied.get(probe) or probe.dumped for probe in silent})
    return {
        rank.pid: {
            "final_stack": spied.get(probe, ()),
            "worker": stacks.workers_part(spied.get(probe.worker, ())) or rank.condition.worker,
            "issued_at": _issued_at(probe, rank) if probe in issuers else (),
        }
        for probe, rank in live.items()
    }


def _is_past_its_call(rank: Rank) -> bool:
    """Its stack does not show where it issued the collective that is pending."""
    pending, condition = rank.record.pending if rank.record else (), rank.condition
    in_call = stacks.distributed_call(condition.stack) or condition.inside == stacks.BACKWARD
    return bool(pending) and rank.state != STOPPED and (pending[0].backend == "nccl" or not in_call)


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


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def _issued_at(probe: Probe, rank: Rank) -> Stack:
    assert rank.record
    call = rank.record.pending[0]
    try:
        for dump in probe.pickles:
            for entry in _PlainData(io.BytesIO(bytes.fromhex(dump))).load().get("entries", ()):
                is_backends = entry["profiling_name"].startswith(call.backend)
                if is_backends and entry["record_id"] == call.record:
                    places = ((f["filename"], f["line"], f["name"]) for f in entry["frames"][:120])
                    return tuple(Frame(str(file), int(n), str(name)) for file, n, name in places)
    except (pickle.UnpicklingError, EOFError, ValueError, LookupError, TypeError, AttributeError):
        pass
    return ()
