"""The supervisor's end of its connections to the probes, and what each probe has reported.

A probe is safelaunch's code inside one of the job's Python processes (see probe/). Each connects to
one Unix socket of the supervisor, the safelaunch process that watches the ranks. We send questions
of one byte. The probe sends lines of JSON, both to answer those and to report events such as a
rendezvous. faulthandler writes its stack dumps to the same connection, as plain text.

`safelaunch status` connects to the same socket, and is called a "visitor" here.

`Probes` owns the socket, and has a `Probe` for each process. probe_source.py and
inspection_source.py decide what to ask, and when.

A rank's profile is the record of how it spends its time, from which the job's pace is worked out.
"""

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
    Phase,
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

# The questions, which probe/answers.py answers.
ASK_PROGRESS = b"p"  # the main thread's stack, and the counts of collectives
ASK_PROGRESS_AND_SOCKETS = b"s"  # the same; and count bytes on sockets until the next ASK_PROGRESS
ASK_RECORDER = b"r"  # the groups, and a dump of torch's Flight Recorder for the pending calls
ASK_RECORDER_FRAMES = b"f"  # a dump of the Flight Recorder with each call's stack, which is slow
ASK_VALUES = b"v"  # a full `Inspection`, of a process that waits or is idle
ASK_VALUES_WHILE_BUSY = b"x"  # the part of an `Inspection` that is safe to read while it runs
ASK_THREADS = b"t"  # an `Inspection` that has only the other threads
ASK_TO_FLUSH = b"e"  # flush standard output, since the job is about to be ended
# Our replies when a probe asks whether it should print its traceback.
YES = b"y"
NO = b"n"

_LONGEST_MESSAGE = 64_000_000  # bytes; enough for a dump of the Flight Recorder with its stacks
_MOST_DUMPED_FRAMES = 200
_UCRED = struct.Struct("iII")  # the kernel's struct ucred: pid, uid and gid


class ProbeState:
    """What the probe in one process has reported.

    A new instance, in which nothing has been reported, stands in for a process that has no probe.
    """

    def __init__(self) -> None:
        # From its answers to ASK_PROGRESS and its messages of joining and leaving:
        self.phase_record = phases.PhaseRecord()
        self.answer = Answer()  # the latest
        # An answer may leave out these two, so each keeps the last value that was given.
        self.threads_cpu = 0.0  # the CPU seconds of the script's other threads
        self.socket_bytes: dict[int, int] = {}  # the bytes on Python's sockets, by thread

        # From the events that it reports:
        self.shape: Shape | None = None  # of its Lightning Trainer or Fabric
        self.uses_nccl = False
        self.uses_rpc = False  # It has called init_rpc.
        self.is_saving = False  # Its main thread is in torch.save. This is reported only on NCCL.
        self.has_no_prompt = False  # It has entered pdb, in a job that has no terminal.
        self.failed_on_our_flag = False  # A frame of its traceback holds the word `--devices`.
        self.failed_read = ""  # the path that its frames held when it last failed to read a file
        self.line_log: LineLog | None = None  # the log of the lines that it has run
        self.child_signal = 0  # the last signal, other than SIGTERM, to kill a child of it; or 0

        # From ASK_RECORDER:
        self.record = Record()
        self.next_dump_at = 0.0  # It is not asked again before this time on the loop's clock.

        # From faulthandler, after a crash or our stack signal:
        self.dumped_stack: Stack = ()
        # The thread that crashed is not a Python thread, so `dumped_stack` is the main thread's.
        self.crashed_elsewhere = False

        # Set by probe_source.py while the main thread waits for a DataLoader:
        self.busy_worker: Probe | None = None  # a worker that is making a batch
        self.worker_pids: list[int] = []  # all of its workers

        # Set by `take_sample`, so that they do not change between two samples:
        self.stack: Stack | None = None  # None if it has not answered since the sample before
        self.has_finished_collective = False  # between the last two samples
        self.sampled = self.answer  # the latest answer as of the last sample
        self.sampled_before = self.answer  # and as of the sample before that

    @property
    def phase(self) -> Phase:
        return self.phase_record.phase

    @property
    def join(self) -> Join | None:
        """The process's latest call of init_process_group, or None if it has made none."""
        return self.phase_record.join

    @property
    def joined_ns(self) -> int:
        """When that call began, in nanoseconds on the wall clock, or 0 if there is none."""
        return self.join.began if self.join else 0

    @property
    def leaving(self) -> Leaving | None:
        """How the process has left its group or begun to exit, or None if it has not."""
        return self.phase_record.leaving

    @property
    def counts_calls(self) -> bool:
        """Whether its collectives can be counted. Groups on MPI and on torchcomms keep no count.

        Without a count, --step-timeout cannot work, and the user is warned of that.
        """
        return bool(self.answer.sequences) or not self.answer.has_groups

    @property
    def step(self) -> int | None:
        """The number of optimizer steps so far, or None if there has been none."""
        step_at_leaving = self.leaving.step if self.leaving else None
        return max(self.answer.step or 0, step_at_leaving or 0) or None

    @property
    def total_socket_bytes(self) -> int:
        """The bytes that the probe has counted on Python's sockets, in all threads.

        They are added to the I/O that /proc shows, so that network traffic is a sign of life too.
        """
        return sum(self.socket_bytes.values())

    @property
    def busy_worker_stack(self) -> Stack:
        """The stack of `busy_worker`, or an empty one if there is no such worker."""
        return frames_after_fork(self.busy_worker.answer.stack) if self.busy_worker else ()

    def take_sample(self) -> None:
        """Make the latest answer this sample's, and compare it with that of the sample before."""
        self.sampled_before = self.sampled
        self.sampled = self.answer
        is_fresh = self.sampled is not self.sampled_before
        self.stack = self.answer.stack if is_fresh else None
        self.has_finished_collective = is_fresh and phases.has_finished_collective(
            self.sampled, self.sampled_before
        )

    def forget_record(self) -> None:
        """Drop the pending calls that were last read, since the process has moved on."""
        self.record = Record()
        self.next_dump_at = 0.0

    def profile_sample(self, now: float, status: str) -> ProfileSample:
        """Return this sample for the rank's profile. `status` is the main thread's, from /proc."""
        answer = self.answer
        stack = self.stack or ()
        waits_through_a_thread = answer.is_a_thread_waiting and is_in_threading(stack)
        return ProfileSample(
            now=now,
            stack=stack,
            worker=self.busy_worker_stack,
            sleeps=status == "S",
            is_waiting=bool(stack) and (answer.is_waiting or waits_through_a_thread),
            has_finished_collective=self.has_finished_collective,
            collectives=sum(answer.sequences),
            messages=answer.messages,
            uses_nccl=self.uses_nccl,
        )


class Probe(ProbeState):
    """The connection to the probe in one process, with all that it has reported."""

    def __init__(self, pid: int, channel: Channel) -> None:
        super().__init__()
        self.pid = pid
        self.channel = channel
        self.greeting = Greeting(parent=0, variables={})
        self.ancestors: list[int] = []  # the pids above it and below us, nearest first
        self.open_questions = 0  # those that were sent and have not been answered
        # It has had ASK_PROGRESS_AND_SOCKETS, and no ASK_PROGRESS since.
        self.counts_sockets = False
        self.spawned_as: int | None = None  # its index, if torch.multiprocessing.spawn started it
        self.submits_jobs = False  # It has submitted a job to Slurm, through submitit.
        self.pickles: tuple[str, ...] = ()  # its answer to ASK_RECORDER_FRAMES, until that is read
        self.inspection: Inspection | None = None  # the latest that it has sent
        self._keeps_dumped_frames = True  # those of the thread that faulthandler is now listing

    @property
    def is_connected(self) -> bool:
        return self.channel.open

    @property
    def has_open_question(self) -> bool:
        """Whether the probe is still connected, and has yet to answer a question."""
        return self.is_connected and self.open_questions > 0

    def ask(self, question: bytes) -> None:
        """Send a question, without waiting for the answer."""
        if question in (ASK_PROGRESS, ASK_PROGRESS_AND_SOCKETS):
            self.counts_sockets = question == ASK_PROGRESS_AND_SOCKETS
        if self.is_connected:
            self.open_questions += 1
            self.channel.send(question)

    def store_answer(self, answer: Answer) -> None:
        """Store an answer to ASK_PROGRESS or ASK_PROGRESS_AND_SOCKETS."""
        self.answer = answer
        self.phase_record = phases.after_answer(self.phase_record, answer)
        self.threads_cpu = answer.threads_cpu or self.threads_cpu
        self.socket_bytes = dict(answer.socket_bytes) or self.socket_bytes

    def read_dump_line(self, line: str) -> None:
        """Take in one line of a faulthandler dump, and build up `dumped_stack`.

        After a crash, the dump lists every Python thread. We keep the one that has crashed, which
        it calls the current thread. If there is none, we keep the last, which is the main thread.
        After our stack signal, the dump has only one thread, under the heading "Stack".
        """
        if line.startswith(("Stack (", "Current thread 0x")):
            self.dumped_stack = ()
            self.crashed_elsewhere = False
            self._keeps_dumped_frames = True
        elif line.startswith("Fatal Python error"):
            self.dumped_stack = ()
            self.crashed_elsewhere = True  # until a current thread is listed
        elif line.startswith("Thread 0x"):
            self._keeps_dumped_frames = self.crashed_elsewhere
            if self.crashed_elsewhere:
                self.dumped_stack = ()
        elif self._keeps_dumped_frames and len(self.dumped_stack) < _MOST_DUMPED_FRAMES:
            if frame := _parse_dumped_frame(line):
                self.dumped_stack += (frame,)


class Probes:
    """Accepts the connections of probes and visitors, and handles their messages."""

    def __init__(self, loop: Loop, listener: socket.socket, logs: Logs) -> None:
        # This is run when a process asks whether to print its traceback. The supervisor sets it
        # before any message is handled.
        self.on_traceback: Callable[[Probe, str], Task]
        self.logs = logs
        self.loop = loop
        self._listener = listener
        self.opened_at = loop.now()
        self.by_pid: dict[int, Probe] = {}  # the job's probes, in the order of their greetings
        # The exit code and time of each process that another of the job's has reaped, by its pid.
        self.reaped: dict[int, tuple[int, float]] = {}
        # Each `safelaunch status` that waits for an answer, with whether it wants --stacks.
        self.visitors: dict[Channel, bool] = {}
        self.identity: Json = {}  # our answer to a visitor that asks which job this is
        self.has_saved = False  # A process has written a file that may be a checkpoint.
        self.has_resumed = False  # A process has loaded a checkpoint that this job wrote.
        self._weight_samples: list[WeightSample] = []
        self._not_finite: list[NotFinite] = []
        self.secret: Secret | None = None  # the one that a process has read from torch's store
        self._channels: list[Channel] = []
        if procfs.AVAILABLE:
            loop.watch(listener.fileno(), self._accept)

    def _accept(self) -> None:
        """Accept the waiting connections, and close any that comes from another user."""
        while connection := accept(self._listener):
            pid, user = credentials(connection)
            if user == os.geteuid():
                channel = Channel(self.loop, connection, _LONGEST_MESSAGE)
                channel.on_line = partial(self._receive_line, Probe(pid, channel))
                self._channels.append(channel)
            else:
                connection.close()

    def catch_up(self) -> None:
        """Handle everything that the probes have sent so far, and ask for an early tick.

        Call this when a process has ended, so that it is not judged without its last messages.
        """
        self._accept()
        for channel in list(self._channels):
            channel.drain()
        self.loop.hurry()

    def _receive_line(self, probe: Probe, line: bytes) -> None:
        """Handle one line from a connection: a JSON message, or part of a faulthandler dump."""
        if not line.startswith(b"{"):
            probe.read_dump_line(line.decode(errors="replace"))
            return
        try:
            self._take(probe, wire.parse(line))
        except Malformed:
            # faulthandler's text may have cut into an answer. Stop waiting for that answer, or the
            # probe would never be asked again.
            probe.open_questions = 0

    def _take(self, probe: Probe, message: Json) -> None:
        """Act on one message, by its kind. One of an unknown kind is ignored."""
        kind = message.get("kind")
        if "thread" in message:  # Every answer to a question has this key, and nothing else does.
            probe.open_questions = max(0, probe.open_questions - 1)

        # Answers to our questions.
        if kind == "answer":
            probe.store_answer(wire.decode(Answer, message))
        elif kind == "recorder":
            probe.record = _decode_record(message, probe.joined_ns)
        elif kind == "frames":
            probe.pickles = wire.decode(tuple[str, ...], message.get("pickles"))
        elif kind == "inspection":
            probe.inspection = wire.decode(Inspection, message)

        # Events in the life of a process.
        elif kind == "hello":
            probe.greeting = wire.decode(Greeting, message)
            self._register(probe)
        elif kind == "spawned":
            probe.spawned_as = wire.decode(int, message.get("index"))
        elif kind == "shape":
            probe.shape = wire.decode(Shape, message)
            self.loop.hurry()
        elif kind == "join":
            probe.phase_record = phases.after_join(wire.decode(Join, message))
            probe.forget_record()
        elif kind == "leaving":
            self._on_leaving(probe, wire.decode(Leaving, message))
        elif kind == "reaped":
            self._on_reaped(probe, wire.decode(Reaped, message))
        elif kind == "traceback":
            text = wire.decode(str, message.get("text"))
            self.loop.start(self.on_traceback(probe, text), owner=self)
        elif kind == "failed_read":
            self._on_failed_read(probe, wire.decode(str, message.get("path")))
        elif kind == "secret":
            self._on_secret(wire.decode(Secret, message))

        # Results of the checks of the weights.
        elif kind == "weights":
            self._on_weight_sample(probe, wire.decode(WeightSample, message))
        elif kind == "not_finite":
            self._not_finite.append(wire.decode(NotFinite, message))

        # Messages that come with a file descriptor.
        elif kind == "output" and probe.channel.fds:
            pipe = wire.decode(OutputPipe, message)
            self.logs.take(pipe.rank, pipe.fd, probe.channel.fds.pop(0))
        elif kind == "line_log" and probe.channel.fds:
            probe.line_log = LineLog(probe.channel.fds.pop(0))

        # Requests from `safelaunch status`.
        elif kind == "identify":
            probe.channel.send(wire.encode(self.identity))
        elif kind in ("status", "stacks"):
            self.visitors[probe.channel] = kind == "stacks"
            self.loop.hurry()

        else:
            self._set_flag(probe, kind, is_so=message.get("is_so", True) is True)

    def _set_flag(self, probe: Probe, kind: object, is_so: bool) -> None:
        """Act on a message that only says that something is so, or is no longer so."""
        if kind == "uses_nccl":
            probe.uses_nccl = is_so
        elif kind == "uses_rpc":
            probe.uses_rpc = is_so
        elif kind == "is_saving":
            probe.is_saving = is_so
        elif kind == "has_no_prompt":
            probe.has_no_prompt = is_so
        elif kind == "failed_on_our_flag":
            probe.failed_on_our_flag = is_so
        elif kind == "submits_jobs":
            probe.submits_jobs = is_so
        elif kind == "has_saved":
            self.has_saved = True
        elif kind == "has_resumed":
            self.has_resumed = True

    def _register(self, probe: Probe) -> None:
        """Add a probe that has greeted us to `by_pid`, unless its process is outside the job."""
        if probe.pid == os.getpid():  # gVisor gives our own credentials for the other end's.
            probe.pid = probe.greeting.pid
        above = ancestors(probe.pid)
        if os.getpid() in above:
            probe.ancestors = above[: above.index(os.getpid())]
        elif is_alive(probe.pid):
            # The process is not below us, so our variables have leaked out of the job.
            probe.channel.close()
            return
        elif parent := self.by_pid.get(probe.greeting.parent):
            # The process has exited already, so only its greeting tells where it belonged.
            probe.ancestors = [parent.pid, *parent.ancestors]
        self.by_pid[probe.pid] = probe

    def _on_leaving(self, probe: Probe, leaving: Leaving) -> None:
        """Record that a process is leaving its group or exiting, as of when it said so."""
        seconds_ago = max(0, time.monotonic() - leaving.at / 1e9)
        sent_at = self.loop.now() - seconds_ago
        probe.phase_record = phases.after_leaving(probe.phase_record, leaving, sent_at)
        if leaving.error:
            self.loop.hurry()  # NVML should be read while the process still holds its GPU.

    def _on_reaped(self, parent: Probe, child: Reaped) -> None:
        """Record the exit of a process that is not our own child, as its parent reports it."""
        self.reaped[child.pid] = child.status, self.loop.now()
        if child.status < 0 and child.status != -signal.SIGTERM:
            parent.child_signal = -child.status
        if child.status and child.pid in self.by_pid:
            self.loop.post(self.catch_up)

    def _on_failed_read(self, probe: Probe, path: str) -> None:
        """Record the file that a process could not read, also for its parent.

        The process may be a worker, whose exception is raised again in the parent.
        """
        probe.failed_read = path
        if parent := self.by_pid.get(probe.greeting.parent):
            parent.failed_read = path

    def _on_secret(self, secret: Secret) -> None:
        """Keep the newest secret, but never replace one from torchrun with one from a rank."""
        has_torchruns_secret = self.secret is not None and self.secret.is_agents
        if secret.is_agents or not has_torchruns_secret:
            self.secret = secret

    def _on_weight_sample(self, probe: Probe, sample: WeightSample) -> None:
        """Keep a sample of weights, marked with the port at which its rank met the others."""
        port: int | None = 0
        if probe.join:
            _, port = addresses.clean(probe.join.endpoint)
        self._weight_samples.append(sample._replace(rendezvous=str(port)))

    async def ask(self, questions: Mapping[Probe, bytes], seconds: float = 0) -> None:
        """Send each probe its question, and wait until all have answered or `seconds` have passed.

        0 means the usual short timeout. A probe that has not answered its last question is skipped.
        An answer that comes later is still stored.
        """
        asked = [probe for probe in questions if not probe.has_open_question]
        for probe in asked:
            probe.ask(questions[probe])
        seconds = seconds or timings.PROBE_ANSWERS
        await self.loop.wait_for(
            lambda: not any(probe.has_open_question for probe in asked), seconds
        )

    def take_weight_checks(self) -> WeightChecks:
        """Return the results of the weight checks that have come since the last call.

        The supervisor that decides for the job collects them, to warn of weights that are not
        finite or that differ between ranks.
        """
        checks = WeightChecks(tuple(self._weight_samples), tuple(self._not_finite))
        self._weight_samples.clear()
        self._not_finite.clear()
        return checks

    def answer_visitors(self, status: Json) -> None:
        """Send the job's status to every `safelaunch status` that is waiting for it."""
        while self.visitors:
            channel, _ = self.visitors.popitem()
            channel.send(wire.encode(status))

    def below(self, pid: int) -> list[Probe]:
        """Return the probes of that process's descendants, in the order of their greetings."""
        return [probe for probe in self.by_pid.values() if pid in probe.ancestors]

    def forget_disconnected(self, except_for: Collection[int]) -> None:
        """Drop the probes whose connections have closed, other than those with the given pids.

        This keeps short-lived processes from piling up. The caller names the ranks' pids, because
        what a rank has reported is still needed after it has exited.
        """
        self._channels = [channel for channel in self._channels if channel.open]
        self.by_pid = {
            pid: probe
            for pid, probe in self.by_pid.items()
            if probe.is_connected or pid in except_for
        }
        self.reaped = {pid: ending for pid, ending in self.reaped.items() if pid in self.by_pid}

    def close(self) -> None:
        """Cancel our tasks, and close the socket and every connection."""
        self.loop.cancel_tasks_of(self)
        self.loop.forget(self._listener.fileno())
        for channel in self._channels:
            channel.close()
        self._listener.close()


def credentials(connection: socket.socket) -> tuple[int, int]:
    """Return the pid and user id at the other end of a Unix socket, as the kernel gives them."""
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    pid, user, _ = _UCRED.unpack(packed)
    return pid, user


def _decode_record(message: Json, joined_ns: int) -> Record:
    """Return the groups and pending calls in an answer to ASK_RECORDER."""
    # Each dump is a text of JSON, as torch wrote it, inside the message's own JSON.
    dumps = [wire.parse(text) for text in wire.decode(list, message.get("dumps"))]
    reply = wire.decode(recorder.Reply, {**message, "dumps": dumps})
    return recorder.read(reply, joined_ns)


def _parse_dumped_frame(line: str) -> Frame | None:
    """Return the frame on a line of a faulthandler dump, if it has one that is not the probe's."""
    match = re.fullmatch(r'  File "(.*)", line ([0-9]{1,9}) in (.*)', line)
    if not match:
        return None
    file, line_number, function = match.groups()
    if "/safelaunch/probe/" in file:
        return None
    # faulthandler writes ASCII, with Python's escapes for any other character.
    file = file.encode().decode("unicode_escape", "replace")
    return Frame(file, int(line_number), function)
