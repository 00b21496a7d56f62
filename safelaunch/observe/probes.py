"""The supervisor's end of the probes: one socket, and what each Python process has said on it."""

from __future__ import annotations

import os
import re
import socket
import struct
import time
from collections.abc import Callable, Iterable
from typing import Any

from ..base import procfs, wire
from ..base.loop import Channel, Loop
from ..judge import recorder
from ..model.evidence import Frame, Record, Shape, Stack
from ..model.probe_messages import Answer, Hello, Joining, Leaving, Reaped, Spawned

POLL, DEEP_POLL, RECORDER, FRAMES, FLUSH = b"p", b"d", b"r", b"f", b"e"
SOCKET_PREFIX = "safelaunch-job-"
_MOST_BYTES = 64_000_000  # a recorder's dump with its frames


class Process:
    def __init__(self, pid: int, channel: Channel) -> None:
        self.pid, self.channel = pid, channel
        self.hello = Hello(0, {})
        self.ancestors: list[int] = []  # within the job, nearest first
        self.thread = 0  # the probe's own
        self.answer: Answer | None = None
        self.answers = 0
        self.questions = 0  # that are still open
        self.join: Joining | None = None
        self.shape: Shape | None = None
        self.leaving: Leaving | None = None
        self.left_at = 0.0
        self.spawned_as: int | None = None
        self.is_safelaunch = False
        self.record: Record | None = None
        self.record_is_current = False
        self.pickles: list[Any] = []
        self.dumped: Stack = ()  # by faulthandler, on a crash or at our signal

    def ask(self, question: bytes) -> None:
        if self.channel.open:
            self.questions += 1
            self.channel.send(question)

    @property
    def owes_an_answer(self) -> bool:
        return self.channel.open and self.questions > 0


class Probes:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.name = f"{SOCKET_PREFIX}{os.getuid()}-{os.urandom(8).hex()}"
        self.processes: dict[int, Process] = {}
        self.news = False  # of the kind that should not wait for the next tick
        self.reaped: dict[int, tuple[int, float]] = {}  # by the job's own processes: code, time
        self.visitors: list[Channel] = []  # `safelaunch status`
        self.identity: dict[str, object] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        if procfs.AVAILABLE:
            self._listener.bind("\0" + self.name)
            self._listener.listen(4096)
            self._listener.setblocking(False)
            loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        while True:
            try:
                line = self._listener.accept()[0]
            except OSError:
                return
            pid, user = peer(line)
            if user == os.geteuid():
                self._admit(pid, line)
            else:
                line.close()

    def _admit(self, pid: int, line: socket.socket) -> None:
        process = Process(pid, Channel(self.loop, line, bool, _MOST_BYTES))
        process.channel.on_line = lambda text: self._hear(process, text)

    def drain(self) -> None:
        if procfs.AVAILABLE:
            self._accept()
            self.loop.step()
        for process in list(self.processes.values()):
            process.channel.drain()

    def _hear(self, process: Process, text: bytes) -> None:
        if not text.startswith(b"{"):
            return _read_dump(process, text.decode(errors="replace"))
        try:
            message = wire.parse(text)
            self._take(process, message.get("kind"), message)
        except wire.Malformed:
            process.questions = 0  # it may have been cut off by faulthandler's text

    def _take(self, process: Process, kind: object, message: dict[str, Any]) -> None:
        if "thread" in message:
            process.questions = max(0, process.questions - 1)
        if kind == "hello":
            process.hello = wire.decode(Hello, message)
            self._enrol(process)
        elif kind == "answer":
            process.answer = wire.decode(Answer, message)
            process.thread, process.answers = process.answer.thread, process.answers + 1
            if process.leaving and process.answer.sequences > process.leaving.sequences:
                process.leaving = None  # it caught its SystemExit and went on
        elif kind == "recorder":
            process.record = recorder.read(message, process.join.began if process.join else 0)
            process.record_is_current = True
        elif kind == "frames":
            process.pickles = wire.decode(list, message.get("pickles", []))
        elif kind == "join":
            process.join, process.leaving = wire.decode(Joining, message), None
        elif kind == "leaving":
            self._leaves(process, wire.decode(Leaving, message))
        elif kind == "reaped":
            reaped = wire.decode(Reaped, message)
            self.reaped[reaped.pid] = reaped.status, self.loop.now()
            self.news |= bool(reaped.status and reaped.pid in self.processes)
        elif kind == "shape":
            process.shape, self.news = wire.decode(Shape, message), True
        elif kind == "spawned":
            process.spawned_as = wire.decode(Spawned, message).index
        elif kind == "nested":
            process.is_safelaunch = True
        elif kind == "identify":
            process.channel.send(wire.encode(self.identity))
        elif kind == "status":
            self.visitors.append(process.channel)
            self.news = True

    def _enrol(self, process: Process) -> None:
        above = procfs.ancestors(process.pid)
        if os.getpid() in above:
            process.ancestors = above[: above.index(os.getpid())]
        elif procfs.is_alive(process.pid):  # our variables have leaked out of the job
            return process.channel.close()
        else:
            parent = self.processes.get(process.hello.parent)
            process.ancestors = [parent.pid, *parent.ancestors] if parent else []
        self.processes[process.pid] = process

    def _leaves(self, process: Process, now: Leaving) -> None:
        first = process.leaving
        if not first:
            process.left_at = self.loop.now() - max(0, time.monotonic() - now.at / 1e9)
        error = next(
            (e for e in (first and first.error, now.error) if e and e.type != "SystemExit"), None
        )
        code = first.code if first and now.code is None else now.code
        first = first or now
        process.leaving = first._replace(how=now.how, code=code, error=error)

    def ask(self, processes: Iterable[Process], question: bytes, seconds: float) -> None:
        """One that has not answered its last question is not asked another."""
        asked = [process for process in processes if not process.owes_an_answer]
        for process in asked:
            process.ask(question)
        self.loop.until(lambda: not any(process.owes_an_answer for process in asked), seconds)

    def forget(self, keep: Callable[[Process], bool]) -> None:
        self.processes = {pid: p for pid, p in self.processes.items() if p.channel.open or keep(p)}
        self.reaped = {pid: news for pid, news in self.reaped.items() if pid in self.processes}

    def close(self) -> None:
        self.loop.forget(self._listener.fileno())
        for channel in [*(process.channel for process in self.processes.values()), *self.visitors]:
            channel.close()
        self._listener.close()


def peer(line: socket.socket) -> tuple[int, int]:
    """The pid and user at the other end, as the kernel vouches."""
    pid, user, _ = struct.unpack("iII", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, user


def _read_dump(process: Process, text: str) -> None:
    if text.startswith(("Stack (", "Current thread")):
        process.dumped = ()
    elif found := re.fullmatch(r'  File "(.*)", line ([0-9]{1,9}) in (.*)', text):
        if len(process.dumped) < 200 and "/safelaunch/probe/" not in found[1]:
            # faulthandler writes ASCII, with Python's escapes for the rest.
            escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(00[01][0-9a-f]{5}))"
            file = re.sub(escape, lambda m: chr(min(int(m[0][2:], 16), 0x10FFFF)), found[1])
            process.dumped += (Frame(file, int(found[2]), found[3]),)
