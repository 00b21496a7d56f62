"""The supervisor's end of the probes: one socket, and what each Python process has said on it."""

from __future__ import annotations

import os
import re
import signal
import socket
import struct
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial

from ..base import addresses, procfs, timings, wire
from ..base.loop import Channel, Loop, Task, accept
from ..base.procfs import ancestors, is_alive
from ..base.types import Json
from ..base.wire import Malformed
from ..model import (
    Frame,
    Inspection,
    Join,
    NotFinite,
    Record,
    Secret,
    Shape,
    Stack,
    WeightChecks,
    WeightSample,
)
from ..model.stacks import frames_after_fork, is_in_threading
from ..process.logs import Logs
from . import phases, recorder
from .line_log import LineLog
from .messages import Answer, Greeting, Leaving, OutputPipe, Reaped
from .profile import ProfileSample

ASK_PROGRESS, ASK_PROGRESS_AND_SOCKETS, ASK_RECORDER, ASK_RECORDER_FRAMES = b"p", b"s", b"r", b"f"
ASK_VALUES, ASK_VALUES_WHILE_BUSY, ASK_THREADS, ASK_TO_FLUSH = b"v", b"x", b"t", b"e"
YES = b"y"
NO = b"n"
# A message of one of these kinds sets the attribute of that name.
_FLAGS = (
    "failed_on_our_flag",
    "uses_nccl",
    "uses_rpc",
    "is_saving",
    "has_saved",
    "has_resumed",
    "has_no_prompt",
    "submits_jobs",
)
_MOST_BYTES = 64_000_000  # a recorder's dump with its frames


class ProbeState:
    """What the probe in one process has said. A process that has none has said nothing."""

    def __init__(self) -> None:
        self.phase_record = phases.PhaseRecord()
        self.answer = Answer()  # the latest
        self.threads_cpu = 0.0
        self.socket_bytes: dict[int, int] = {}  # by thread
        self.shape: Shape | None = None
        self.uses_nccl = self.uses_rpc = self.is_saving = False
        self.has_no_prompt = False  # It has entered pdb, in a job that has no terminal.
        self.failed_on_our_flag = False  # A frame of its traceback holds the word `--devices`.
        self.failed_read = ""  # the path that its frames held when it last failed to read a file
        self.line_log: LineLog | None = None
        self.child_signal = 0  # that last killed a child of its, SIGTERM apart
        self.forget_record()
        self.dumped: Stack = ()  # by faulthandler, on a crash or at our signal
        self.crashed_elsewhere = False  # That dump has no current thread, so it is the main one's.
        self.worker: Probe | None = None  # the DataLoader worker that it waits for
        self.workers: list[int] = []  # and all that it has
        # As of the last sample:
        self.stack: Stack | None = None  # None if it had not answered since the sample before
        self.has_finished_collective = False
        self.sampled = self.sampled_before = self.answer

    @property
    def join(self) -> Join | None:
        return self.phase_record.join

    @property
    def counts_calls(self) -> bool:
        """Its groups count their calls. Those on MPI and on torchcomms do not."""
        return bool(self.answer.sequences) or not self.answer.has_groups

    @property
    def step(self) -> int | None:
        """The number of optimizer steps so far, or None if there has been none."""
        leaving = self.phase_record.leaving
        return max(self.answer.step or 0, (leaving and leaving.step) or 0) or None

    def take_sample(self) -> None:
        self.sampled_before = self.sampled
        self.sampled = self.answer
        is_fresh = self.sampled is not self.sampled_before
        self.stack = self.answer.stack if is_fresh else None
        self.has_finished_collective = is_fresh and phases.has_finished_collective(
            self.sampled, self.sampled_before
        )

    def forget_record(self) -> None:
        self.record = Record()
        self.record_holds_until = 0.0

    def profile_sample(self, now: float, status: str) -> ProfileSample:
        answer = self.answer
        stack = self.stack or ()
        waits_for_a_thread = answer.is_a_thread_waiting and is_in_threading(stack)
        return ProfileSample(
            now=now,
            stack=stack,
            worker=frames_after_fork(self.worker.answer.stack) if self.worker else (),
            sleeps=status == "S",
            is_waiting=bool(stack and (answer.is_waiting or waits_for_a_thread)),
            has_finished_collective=self.has_finished_collective,
            collectives=sum(answer.sequences),
            messages=answer.messages,
            uses_nccl=self.uses_nccl,
        )


class Probe(ProbeState):
    def __init__(self, pid: int, channel: Channel) -> None:
        super().__init__()
        self.pid = pid
        self.channel = channel
        self.greeting = Greeting(0, {})
        self.ancestors: list[int] = []  # within the job, nearest first
        self.questions = 0  # that are still open
        self.is_watched = False  # It counts the bytes on its sockets, until it is polled plainly.
        self.spawned_as: int | None = None  # its index under torch.multiprocessing.spawn
        self.submits_jobs = False  # to Slurm, through submitit
        self.pickles: tuple[str, ...] = ()
        self.inspection: Inspection | None = None
        self._takes_frames = True  # of the thread that is being dumped

    @property
    def owes_an_answer(self) -> bool:
        return self.channel.open and self.questions > 0

    def ask(self, question: bytes) -> None:
        if question in (ASK_PROGRESS, ASK_PROGRESS_AND_SOCKETS):
            self.is_watched = question == ASK_PROGRESS_AND_SOCKETS
        if self.channel.open:
            self.questions += 1
            self.channel.send(question)

    def take(self, answer: Answer) -> None:
        self.answer = answer
        self.phase_record = phases.after_answer(self.phase_record, answer)
        self.threads_cpu = answer.threads_cpu or self.threads_cpu
        self.socket_bytes = dict(answer.socket_bytes) or self.socket_bytes

    def read_dump(self, line: str) -> None:
        """We keep the thread that has crashed, or else the last, which is the main one."""
        if line.startswith(("Stack (", "Current thread 0x")):
            self.dumped, self.crashed_elsewhere, self._takes_frames = (), False, True
        elif line.startswith("Fatal Python error"):
            self.dumped = ()
            self.crashed_elsewhere = True
        elif line.startswith("Thread 0x"):
            self._takes_frames = self.crashed_elsewhere
            self.dumped = () if self.crashed_elsewhere else self.dumped
        elif self._takes_frames and len(self.dumped) < 200:
            self.dumped += _dumped_frame(line)


class Probes:
    def __init__(self, loop: Loop, listener: socket.socket, logs: Logs) -> None:
        self.on_traceback: Callable[[Probe, str], Task]  # It is set before any probe is heard.
        self.logs = logs
        self.loop, self._listener, self.opened_at = loop, listener, loop.now()
        self.by_pid: dict[int, Probe] = {}
        self.reaped: dict[int, tuple[int, float]] = {}  # by the job's own processes: code, time
        self.visitors: dict[Channel, bool] = {}  # each `safelaunch status`, and if with --stacks
        self.identity: Json = {}
        self.has_saved = False
        self.has_resumed = False
        self._weight_samples: list[WeightSample] = []
        self._not_finite: list[NotFinite] = []
        self.secret: Secret | None = None
        self._channels: list[Channel] = []
        if procfs.AVAILABLE:
            loop.watch(listener.fileno(), self._accept)

    def _accept(self) -> None:
        while connection := accept(self._listener):
            pid, user = credentials(connection)
            if user == os.geteuid():
                self._channels.append(channel := Channel(self.loop, connection, _MOST_BYTES))
                channel.on_line = partial(self._hear, Probe(pid, channel))
            else:
                connection.close()

    def catch_up(self) -> None:
        """A process has ended, and is not to be judged before all that was said has been read."""
        self._accept()
        for channel in list(self._channels):
            channel.drain()
        self.loop.hurry()

    def _hear(self, probe: Probe, text: bytes) -> None:
        if not text.startswith(b"{"):
            return probe.read_dump(text.decode(errors="replace"))
        try:
            self._take(probe, wire.parse(text))
        except Malformed:
            probe.questions = 0  # It may have been cut off by faulthandler's text.

    def _take(self, probe: Probe, message: Json) -> None:
        kind = message.get("kind")
        if "thread" in message:
            probe.questions = max(0, probe.questions - 1)
        if kind == "hello":
            probe.greeting = wire.decode(Greeting, message)
            self._enrol(probe)
        elif kind == "answer":
            probe.take(wire.decode(Answer, message))
        elif kind == "recorder":
            dumps = map(wire.parse, wire.decode(list, message.get("dumps")))
            reply = wire.decode(recorder.Reply, {**message, "dumps": [*dumps]})
            probe.record = recorder.read(reply, probe.join.began if probe.join else 0)
        elif kind == "frames":
            probe.pickles = wire.decode(tuple[str, ...], message.get("pickles"))
        elif kind == "inspection":
            probe.inspection = wire.decode(Inspection, message)
        elif kind == "join":
            probe.phase_record = phases.after_join(wire.decode(Join, message))
            probe.forget_record()
        elif kind == "leaving":
            told = wire.decode(Leaving, message)
            at = self.loop.now() - max(0, time.monotonic() - told.at / 1e9)
            probe.phase_record = phases.after_leaving(probe.phase_record, told, at)
            if told.error:
                self.loop.hurry()  # Its GPU is to be read while it still holds it.
        elif kind == "reaped":
            pid, status = wire.decode(Reaped, message)
            self.reaped[pid] = status, self.loop.now()
            if 0 > status != -signal.SIGTERM:
                probe.child_signal = -status
            if status and pid in self.by_pid:
                self.loop.post(self.catch_up)
        elif kind == "shape":
            probe.shape = wire.decode(Shape, message)
            self.loop.hurry()
        elif kind == "spawned":
            probe.spawned_as = wire.decode(int, message.get("index"))
        elif kind in _FLAGS:
            setattr(probe, kind, message.get("is_so", True) is True)
            self.has_saved |= kind == "has_saved"
            self.has_resumed |= kind == "has_resumed"
        elif kind == "weights":
            sample = wire.decode(WeightSample, message)
            port = addresses.clean(probe.join.endpoint)[1] if probe.join else 0
            self._weight_samples.append(sample._replace(rendezvous=str(port)))
        elif kind == "not_finite":
            self._not_finite.append(wire.decode(NotFinite, message))
        elif kind == "secret":
            secret = wire.decode(Secret, message)
            if secret.is_agents or not (self.secret and self.secret.is_agents):
                self.secret = secret
        elif kind == "traceback":
            text = wire.decode(str, message.get("text"))
            self.loop.start(self.on_traceback(probe, text), owner=self)
        elif kind == "output" and probe.channel.fds:
            self.logs.take(*wire.decode(OutputPipe, message), probe.channel.fds.pop(0))
        elif kind == "line_log" and probe.channel.fds:
            probe.line_log = LineLog(probe.channel.fds.pop(0))
        elif kind == "failed_read":
            path = wire.decode(str, message.get("path"))
            for each in (probe, self.by_pid.get(probe.greeting.parent)):  # It may be a worker.
                if each:
                    each.failed_read = path
        elif kind == "identify":
            probe.channel.send(wire.encode(self.identity))
        elif kind in ("status", "stacks"):
            self.visitors[probe.channel] = kind == "stacks"
            self.loop.hurry()

    def _enrol(self, probe: Probe) -> None:
        if probe.pid == os.getpid():  # gVisor gives our own credentials for the other end's.
            probe.pid = probe.greeting.pid
        above = ancestors(probe.pid)
        if os.getpid() in above:
            probe.ancestors = above[: above.index(os.getpid())]
        elif is_alive(probe.pid):  # Our variables have leaked out of the job.
            return probe.channel.close()
        elif parent := self.by_pid.get(probe.greeting.parent):
            probe.ancestors = [parent.pid, *parent.ancestors]
        self.by_pid[probe.pid] = probe

    async def ask(self, questions: Mapping[Probe, bytes], seconds: float = 0) -> None:
        """One that has not answered its last question is not asked another."""
        asked = [probe for probe in questions if not probe.owes_an_answer]
        for probe in asked:
            probe.ask(questions[probe])
        seconds = seconds or timings.PROBE_ANSWERS
        await self.loop.wait_for(lambda: not any(p.owes_an_answer for p in asked), seconds)

    def take_weight_checks(self) -> WeightChecks:
        """Return the results of the weight checks that have come since the last call."""
        checks = WeightChecks(tuple(self._weight_samples), tuple(self._not_finite))
        self._weight_samples.clear()
        self._not_finite.clear()
        return checks

    def answer_visitors(self, status: Json) -> None:
        while self.visitors:
            self.visitors.popitem()[0].send(wire.encode(status))

    def below(self, pid: int) -> list[Probe]:
        return [probe for probe in self.by_pid.values() if pid in probe.ancestors]

    def forget_the_dead(self, except_for: Collection[int]) -> None:
        self._channels = [channel for channel in self._channels if channel.open]
        self.by_pid = {n: p for n, p in self.by_pid.items() if p.channel.open or n in except_for}
        self.reaped = {pid: news for pid, news in self.reaped.items() if pid in self.by_pid}

    def close(self) -> None:
        self.loop.cancel_tasks_of(self)
        self.loop.forget(self._listener.fileno())
        for channel in self._channels:
            channel.close()
        self._listener.close()


def credentials(connection: socket.socket) -> tuple[int, int]:
    """The pid and user at the other end, as the kernel vouches."""
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("iII", packed)[:2]


def _dumped_frame(line: str) -> Stack:
    found = re.fullmatch(r'  File "(.*)", line ([0-9]{1,9}) in (.*)', line)
    if not found or "/safelaunch/probe/" in found[1]:
        return ()
    # faulthandler writes ASCII, with Python's escapes for the rest.
    file = found[1].encode().decode("unicode_escape", "replace")
    return (Frame(file, int(found[2]), found[3]),)
