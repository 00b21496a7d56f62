"""NVML as a source of evidence. It is asked at each look while ranks stand still, else seldom."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from math import inf

from ..base import procfs, timings, wire
from ..base.console import say
from ..base.errors import Refusal
from ..base.loop import Channel
from ..base.wire import Malformed
from ..judge import gpu_work
from ..model import Gpu, GpuFault, GpuReading
from ..model import gpu_faults as faults
from ..process import children
from ..process.children import of_the_job
from . import gpu_holders
from .roster import LocalRank, Roster

_READER = os.path.abspath(f"{__file__}/../nvml_reader.py")
_MOST_BYTES = 1_000_000


class GpuSource:
    def __init__(self, roster: Roster, visible: Sequence[str], chosen: Sequence[str]) -> None:
        """`chosen` names those of the visible GPUs that the ranks were launched for."""
        self.roster = roster
        self.loop = roster.loop
        self.visible = visible
        self._chosen = chosen
        self._readings: tuple[GpuReading, ...] = ()
        self._read_at = -inf
        self._owes_an_answer = False
        self._at_launch: dict[str, GpuReading] | None = None  # by UUID
        self._channel = self._start() if visible else None
        self._ask()

    async def warn_of_holders(self, run_id: str) -> None:
        """Before the ranks have taken any memory, since in a container their pids are not ours."""
        await self.loop.wait_for(lambda: self._readings, timings.SOURCE_ANSWERS)
        chosen = gpu_work.unclaimed(self._readings, self._chosen, ours=())
        ranks = {rank.pid: rank.number for rank in self.roster.ranks}
        for line in await self.loop.in_thread(
            partial(gpu_holders.at_launch, chosen, ranks, run_id)
        ):
            say(f"warning: {line}")

    def _start(self) -> Channel:
        ours, theirs = socket.socketpair()
        # If it cannot be started, its socket closes, as it does where there is no NVML.
        with theirs, suppress(OSError, Refusal), open(os.devnull, "w") as null:
            streams = {0: theirs.fileno(), 1: theirs.fileno(), 2: null.fileno()}
            argv = [sys.executable, "-IS", _READER]
            children.helpers.add(children.spawn(argv, os.environ, streams, launcher=True))
        channel = Channel(self.loop, ours, _MOST_BYTES)
        channel.on_line = self._hear
        return channel

    def _hear(self, line: bytes) -> None:
        try:
            self._readings = wire.decode(tuple[GpuReading, ...], wire.parse(line))
        except Malformed:
            return  # The library has printed something of its own.
        self._read_at = self.loop.now()
        self._owes_an_answer = False
        if self._at_launch is None:  # A late reading may show the job's own processes already.
            is_late = _may_have_a_context(of_the_job())
            self._at_launch = {} if is_late else {each.uuid: each for each in self._readings}
        for rank in self.roster.live:
            # Every rank may also have a context on GPU 0, so its own is the least shared.
            own = gpu_work.used_by(self._readings, [rank.pid])
            rank.gpus = own or rank.gpus
            if reading := min(own, key=lambda each: len(each.pids), default=None):
                rank.profile.add_reading(self._read_at, reading)

    def _ask(self, numbers: Iterable[int] = ()) -> Channel | None:
        """A reader that has not answered is neither asked again nor waited for, nor replaced."""
        if not self._channel or self._owes_an_answer:
            return None
        self._owes_an_answer = True
        self._channel.send(f"{' '.join(map(str, numbers))}\n".encode())
        return self._channel

    async def read(self) -> None:
        if channel := self._ask():
            await self.loop.wait_for(
                lambda: not self._owes_an_answer or not channel.open, timings.NVML_ANSWERS
            )

    async def poll(self, ranks: Sequence[LocalRank]) -> None:
        self._channel = self._channel or self._start()
        trains = all(rank.probe_state.has_finished_collective for rank in ranks)
        if not trains:
            await self.read()
        elif self.loop.now() - self._read_at >= timings.NVML_WHILE_TRAINING:
            self._ask({gpu.number for rank in ranks for gpu in rank.gpus})  # for the pace
        for rank in ranks:
            rank.gpu = Gpu.UNSEEN if trains else self.state_of(rank)

    def state_of(self, rank: LocalRank) -> Gpu:
        if self.loop.now() - self._read_at > timings.NVML_KNOWN_FOR:
            return Gpu.UNSEEN
        family = self.roster.family(rank)
        if own := gpu_work.used_by(self._readings, family):
            return gpu_work.state_of(own)
        # A rank that has no CUDA context must not be credited with a stranger's work.
        if not _may_have_a_context(family):
            return Gpu.UNSEEN
        candidates = self._unclaimed(self.visible)
        return gpu_work.state_of([each for each in candidates if not self._is_a_neighbours(each)])

    def _is_a_neighbours(self, reading: GpuReading) -> bool:
        can_match_pids = procfs.has_the_hosts_pids() or any(r.gpus for r in self.roster.ranks)
        at_launch = (self._at_launch or {}).get(reading.uuid)
        is_chosen = not self._chosen or gpu_work.is_named(reading, self._chosen)
        return gpu_work.is_a_neighbours(reading, at_launch, is_chosen, can_match_pids)

    def fault_of(self, rank: LocalRank) -> GpuFault | None:
        if not faults.fault_of(self._readings, inf):
            return None
        own = [each for each in self._readings if each.uuid in (gpu.uuid for gpu in rank.gpus)]
        if not own and not rank.probe_state.uses_nccl:
            return None
        still_for = max(0.0, self._read_at - rank.activity.last_working_at)
        return faults.fault_of(
            own or self._unclaimed(self._chosen), still_for + timings.XID_PRECEDES
        )

    def _unclaimed(self, among: Sequence[str]) -> list[GpuReading]:
        return gpu_work.unclaimed(self._readings, among, of_the_job())

    def close(self) -> None:
        self.loop.cancel_tasks_of(self)
        if self._channel:
            self._channel.close()


def _may_have_a_context(pids: Iterable[int]) -> bool:
    """Return whether any has initialised CUDA. Even `torch.cuda.is_available()` does that."""
    return any("/dev/nvidia-uvm" in procfs.descriptors(pid).values() for pid in pids)
