"""NVML as a source of evidence: whether each rank's GPU is working, and whether it has a fault.

NVML is read by a child process, the "reader" (nvml_reader.py), because a call into a hung driver
never returns. The observer has it read at every sample in which some rank has finished no
collective, and only now and then while the job trains. judge/gpu_work.py interprets the readings.

NVML lists processes by the host's pids. Inside a container those are not the pids that we see, so
much of this file deals with ranks that cannot be matched to a GPU.

A rank's profile is the record of how it spends its time, from which the job's pace is worked out.
The roster lists which of this supervisor's processes are ranks.
"""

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
from ..model import Gpu, GpuFault, GpuReading, gpu_faults
from ..process import children
from ..process.children import job_pids
from . import gpu_holders
from .roster import LocalRank, Roster

_READER = os.path.abspath(f"{__file__}/../nvml_reader.py")
_LONGEST_ANSWER = 1_000_000  # bytes


class GpuSource:
    """Runs the NVML reader, keeps its latest readings, and relates them to the ranks."""

    def __init__(self, roster: Roster, visible: Sequence[str], chosen: Sequence[str]) -> None:
        """Start the reader, if any GPU is visible.

        `visible` names the GPUs that the ranks can see, each by its index or UUID. `chosen` names
        those of them that the ranks were launched for.
        """
        self.roster = roster
        self.loop = roster.loop
        self.visible = visible
        self._chosen = chosen
        self._readings: tuple[GpuReading, ...] = ()  # the reader's latest answer
        self._read_at = -inf  # when that arrived
        self._has_open_request = False
        # The first readings, by UUID, which show what other jobs were using. None until they come.
        self._readings_at_launch: dict[str, GpuReading] | None = None
        self._channel = self._start_reader() if visible else None
        self._request_readings()

    async def warn_of_holders(self, run_id: str) -> None:
        """Warn of processes outside the job that hold memory on the chosen GPUs.

        Call this before the ranks have taken any memory. In a container, NVML lists them under
        other pids, so they would look like outsiders.
        """
        await self.loop.wait_for(lambda: self._readings, timings.SOURCE_ANSWERS)
        chosen = gpu_work.unclaimed(self._readings, self._chosen, ours=())
        rank_by_pid = self.roster.numbers_by_pid()
        find_warnings = partial(gpu_holders.warnings_at_launch, chosen, rank_by_pid, run_id)
        for warning in await self.loop.in_thread(find_warnings):
            say(f"warning: {warning}")

    def _start_reader(self) -> Channel:
        """Start the reader, and return the channel to its standard input and output.

        If it cannot be started, the channel just closes, as it does on a host that has no NVML.
        """
        ours, theirs = socket.socketpair()
        with theirs, suppress(OSError, Refusal), open(os.devnull, "w") as null:
            streams = {0: theirs.fileno(), 1: theirs.fileno(), 2: null.fileno()}
            argv = [sys.executable, "-IS", _READER]
            children.helpers.add(children.spawn(argv, os.environ, streams, launcher=True))
        channel = Channel(self.loop, ours, _LONGEST_ANSWER)
        channel.on_line = self._receive_readings
        return channel

    def _receive_readings(self, line: bytes) -> None:
        """Store an answer of the reader, note which GPUs each rank uses, and update its profile."""
        try:
            self._readings = wire.decode(tuple[GpuReading, ...], wire.parse(line))
        except Malformed:
            return  # The NVML library has printed something of its own.
        self._read_at = self.loop.now()
        self._has_open_request = False
        if self._readings_at_launch is None:
            # If the job has begun to use CUDA, it is too late to tell its processes from others.
            is_late = _may_have_a_context(job_pids())
            self._readings_at_launch = {} if is_late else {gpu.uuid: gpu for gpu in self._readings}
        for rank in self.roster.live:
            if used := gpu_work.used_by(self._readings, [rank.pid]):
                rank.gpus = used
                # Every rank may also have a context on GPU 0, so its own GPU is the least shared.
                own_gpu = min(used, key=lambda gpu: len(gpu.pids))
                rank.profile.add_reading(self._read_at, own_gpu)

    def _request_readings(self, numbers: Iterable[int] = ()) -> Channel | None:
        """Ask the reader for those GPUs, or for all. Return its channel, or None if not asked.

        A reader that has not answered the last request is not asked again, waited for or replaced.
        """
        if not self._channel or self._has_open_request:
            return None
        self._has_open_request = True
        self._channel.send(f"{' '.join(map(str, numbers))}\n".encode())
        return self._channel

    async def read(self) -> None:
        """Ask for fresh readings of all GPUs, and wait briefly for them."""
        if channel := self._request_readings():
            await self.loop.wait_for(
                lambda: not self._has_open_request or not channel.open, timings.NVML_ANSWERS
            )

    async def poll(self, ranks: Sequence[LocalRank]) -> None:
        """Set each rank's `gpu` for this sample. It is UNSEEN while all ranks are training.

        A rank whose GPU computes counts as alive, even though its main thread may stand still.
        """
        if not self._channel:  # No GPU was visible at launch, but a rank uses NCCL.
            self._channel = self._start_reader()
        is_training = all(rank.probe_state.has_finished_collective for rank in ranks)
        if not is_training:
            await self.read()
        elif self.loop.now() - self._read_at >= timings.NVML_WHILE_TRAINING:
            # These readings only go into the ranks' profiles, so we do not wait for them.
            self._request_readings({gpu.number for rank in ranks for gpu in rank.gpus})
        for rank in ranks:
            rank.gpu = Gpu.UNSEEN if is_training else self.state_of(rank)

    def state_of(self, rank: LocalRank) -> Gpu:
        """Return what the rank's GPUs are doing, by the latest readings.

        If NVML lists none of its processes, any GPU that may be the rank's is counted.
        """
        if self.loop.now() - self._read_at > timings.NVML_KNOWN_FOR:
            return Gpu.UNSEEN
        family = self.roster.family(rank)
        if used := gpu_work.used_by(self._readings, family):
            return gpu_work.state_of(used)
        # A rank that has no CUDA context must not be credited with another job's work.
        if not _may_have_a_context(family):
            return Gpu.UNSEEN
        candidates = self._unclaimed(self.visible)
        return gpu_work.state_of([gpu for gpu in candidates if not self._is_another_jobs(gpu)])

    def _is_another_jobs(self, reading: GpuReading) -> bool:
        """Return whether a GPU that lists none of our processes shows only another job's work."""
        can_match_pids = procfs.has_the_hosts_pids() or any(rank.gpus for rank in self.roster.ranks)
        at_launch = (self._readings_at_launch or {}).get(reading.uuid)
        is_chosen = not self._chosen or gpu_work.is_named(reading, self._chosen)
        return gpu_work.belongs_to_another_job(reading, at_launch, is_chosen, can_match_pids)

    def fault_of(self, rank: LocalRank) -> GpuFault | None:
        """Return a fault that came shortly before the rank last worked, or since then, if any.

        The GPUs that count are those on which NVML last listed the rank. For a rank on NCCL that
        it has never listed, they are the chosen GPUs that list none of our processes.
        """
        if not gpu_faults.fault_of(self._readings, inf):
            return None
        own_uuids = {gpu.uuid for gpu in rank.gpus}
        own = [gpu for gpu in self._readings if gpu.uuid in own_uuids]
        if not own and not rank.probe_state.uses_nccl:
            return None
        seconds_since_work = max(0.0, self._read_at - rank.activity.last_working_at)
        candidates = own or self._unclaimed(self._chosen)
        return gpu_faults.fault_of(candidates, seconds_since_work + timings.XID_PRECEDES)

    def _unclaimed(self, among: Sequence[str]) -> list[GpuReading]:
        """Return the readings of those of the named GPUs that list none of the job's processes."""
        return gpu_work.unclaimed(self._readings, among, job_pids())

    def close(self) -> None:
        """Cancel our tasks and close the channel, upon which the reader exits."""
        self.loop.cancel_tasks_of(self)
        if self._channel:
            self._channel.close()


def _may_have_a_context(pids: Iterable[int]) -> bool:
    """Return whether any of those processes has initialised CUDA.

    Even `torch.cuda.is_available()` does that, so the process need not have a context.
    """
    return any("/dev/nvidia-uvm" in procfs.descriptors(pid).values() for pid in pids)
