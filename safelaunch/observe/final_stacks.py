"""Stacks that cost too much, or disturb too much, to take from a job that is to go on."""

from __future__ import annotations

import io
import itertools
import json
import pickle
import re
import signal
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

from ..base import procfs
from ..judge import stacks
from ..model.evidence import STOPPED, Frame, Rank, Stack
from ..process import children
from ..sites.machine import ask
from .observer import workers_part
from .probes import FRAMES, Process
from .roster import Member
from .sampler import Sampler
from .script_text import annotate

_STACK_SIGNAL = getattr(signal, "SIGRTMAX", 0) - 3  # as in probe/line.py
_NOT_THE_JOBS = "^<native|/safelaunch/probe/"
_MOST_ASKED = 2  # on each node


def gather(
    sampler: Sampler,
    members: Sequence[Member],
    ranks: Sequence[Rank],
    culprits: Collection[int],
    ending: bool,
) -> tuple[Rank, ...]:
    """The same ranks in the same states, with what stacks can be added."""
    live = [(m.process, rank) for m, rank in zip(members, ranks) if m.process and m.is_alive]
    silent = [process for process, rank in live if not rank.condition.fresh]
    workers = {pid: reading.worker for pid, reading in sampler.readings.items() if reading.worker}
    silent += [worker for worker in workers.values() if worker.owes_an_answer]
    spied = {process.pid: _spy(process.pid, ending) for process in silent[:_MOST_ASKED]}
    issuers = [(p, rank) for p, rank in live if rank.number in culprits and _is_past_its_call(rank)]
    if ending:
        sampler.probes.ask([process for process, _ in issuers[:_MOST_ASKED]], FRAMES, 2)
        _signal_for_stacks(sampler, [process for process in silent if not spied.get(process.pid)])
    stack = {process.pid: spied.get(process.pid) or process.dumped for process in silent}
    issued = {rank.pid: _issued_at(process, rank) for process, rank in issuers}

    def completed(rank: Rank) -> Rank:
        worker = workers.get(rank.pid)
        condition = rank.condition._replace(
            stack=annotate(stack.get(rank.pid, ())) or rank.condition.stack,
            worker=workers_part(stack.get(worker.pid, ()) if worker else ())
            or rank.condition.worker,
            issued_at=annotate(issued.get(rank.pid, ())),
        )
        return rank._replace(condition=condition)

    return tuple(map(completed, ranks))


def _is_past_its_call(rank: Rank) -> bool:
    pending = rank.record.pending if rank.record else ()
    in_call = (
        stacks.distributed_call(rank.condition.stack) or rank.condition.inside == stacks.BACKWARD
    )
    return bool(pending) and rank.state != STOPPED and (pending[0].backend == "nccl" or not in_call)


def _signal_for_stacks(sampler: Sampler, processes: Sequence[Process]) -> None:
    """faulthandler answers while the GIL is held, but its signal cuts a native sleep short."""
    asked = [p for p in processes if p.channel.open and procfs.handles(p.pid, _STACK_SIGNAL)]
    for process in asked:
        children.send_to_main_thread(process.pid, _STACK_SIGNAL)
    children.send([process.pid for process in asked], signal.SIGCONT)
    if asked and sampler.probes.loop.until(lambda: all(process.dumped for process in asked), 1):
        sampler.probes.loop.until(bool, 0.05)  # for the rest of the lines


def _spy(pid: int, native: bool) -> Stack:
    """By py-spy, if it is installed and ptrace is allowed."""
    native &= procfs.stat(pid).status not in ("T", "D")  # native unwinding has to stop it
    argv = ["py-spy", "dump", "--json", "--full-filenames", "--pid", str(pid)]
    try:
        threads = json.loads(ask([*argv, "--native" if native else "--nonblocking"], 2))
        main = [thread for thread in threads if thread.get("os_thread_id") == pid] or threads[-1:]
        frames = tuple(map(_spied_frame, main[0]["frames"]))
    except (ValueError, LookupError, TypeError, AttributeError):
        return ()
    # Of the native frames, only those above Python's tell what it waits for.
    native_frames = tuple(itertools.takewhile(lambda f: f.file.startswith("<native"), frames))
    python_frames = tuple(frame for frame in frames if not re.search(_NOT_THE_JOBS, frame.file))
    return native_frames + python_frames if stacks.users_frame(python_frames) else ()


def _spied_frame(frame: dict[str, Any]) -> Frame:
    file = (
        f"<native {frame['module'].rpartition('/')[2]}>" if frame["module"] else frame["filename"]
    )
    return Frame(str(file), int(frame["line"]), str(frame["name"]))


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def _issued_at(process: Process, rank: Rank) -> Stack:
    assert rank.record
    call = rank.record.pending[0]
    try:
        for dump in process.pickles:
            for entry in _PlainData(io.BytesIO(bytes.fromhex(dump))).load().get("entries", ()):
                if entry["record_id"] == call.record and entry["profiling_name"].startswith(
                    call.backend
                ):
                    frames = entry["frames"][:120]
                    return tuple(
                        Frame(str(f["filename"]), int(f["line"]), str(f["name"])) for f in frames
                    )
    except (pickle.UnpicklingError, EOFError, ValueError, LookupError, TypeError, AttributeError):
        pass
    return ()
