"""The one event loop, and lines of text over a socket."""

from __future__ import annotations

import os
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable

from . import console

Callback = Callable[[], object]
_LONGEST_STEP = 3  # seconds; after a longer gap we were stopped or starved, and saw nothing
_USUAL_STEP = 1  # what such a gap counts for, so that time limits still run out


class Loop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._posted: deque[Callback] = deque()
        self._due: dict[Callback, float] = {}
        self._wake, self._waker = pipe()
        self._clock, self._read_at = 0.0, time.monotonic()
        self.watch(self._wake, self._run_posted)

    def now(self) -> float:
        """Seconds that we have spent watching."""
        read_at = time.monotonic()
        gap = read_at - self._read_at
        self._clock += gap if gap <= _LONGEST_STEP else _USUAL_STEP
        self._read_at = read_at
        return self._clock

    def watch(self, fd: int, callback: Callback, writing: bool = False) -> None:
        self.forget(fd)
        self._selector.register(
            fd, selectors.EVENT_WRITE if writing else selectors.EVENT_READ, callback
        )

    def forget(self, fd: int) -> None:
        if fd >= 0 and fd in self._selector.get_map():
            self._selector.unregister(fd)

    def later(self, seconds: float, callback: Callback) -> None:
        """Unless that callback is due already."""
        self._due.setdefault(callback, self.now() + seconds)

    def post(self, callback: Callback) -> None:
        """From any thread."""
        self._posted.append(callback)
        try:
            os.write(self._waker, b".")
        except BlockingIOError:
            pass

    def _run_posted(self) -> None:
        os.read(self._wake, 4096)
        while self._posted:
            self._posted.popleft()()

    def until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Handle events until the condition holds or the time is up, and say which it was."""
        deadline = self.now() + seconds
        while not condition():
            left = deadline - self.now()
            self.step(min(max(left, 0), 1))
            if left <= 0:
                return bool(condition())
        return True

    def step(self, seconds: float = 0) -> None:
        streams = [stream for stream in (console.stdout, console.stderr) if stream.backlog]
        for stream in streams:
            self.watch(stream.fd, bool, writing=True)
        events = self._selector.select(
            min([seconds, *(at - self.now() for at in self._due.values())])
        )
        for stream in streams:
            self.forget(stream.fd)
            stream.flush()
        for key, _ in events:
            if self._selector.get_map().get(key.fd) is key:  # not closed by an earlier callback
                key.data()
        for callback in [callback for callback, at in self._due.items() if at <= self.now()]:
            del self._due[callback]
            callback()


def pipe() -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    return ends


class Channel:
    """Never blocks, and closes on a peer that sends or leaves unread too much."""

    def __init__(
        self, loop: Loop, line: socket.socket, on_line: Callable[[bytes], object], most: int
    ) -> None:
        self.loop, self.socket, self.on_line, self.most = loop, line, on_line, most
        self.open, self.closed_at = True, 0.0
        self._inbox, self._outbox = bytearray(), bytearray()
        line.setblocking(False)
        loop.watch(line.fileno(), self.receive)

    def receive(self) -> bool:
        try:
            data = self.socket.recv(1 << 16) if self.open else b""
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self._inbox += data
        if b"\n" in data:
            *lines, self._inbox = self._inbox.split(b"\n")
            for line in lines:
                if self.open and len(line) <= self.most:
                    self.on_line(bytes(line))
                else:
                    self.close()
        if not data or len(self._inbox) > self.most:
            self.close()
        return self.open

    def drain(self) -> None:
        """Take what a peer wrote before it exited."""
        for _ in range(1000):
            if not self.receive():
                return

    def send(self, data: bytes) -> None:
        if self.open:
            waiting = bool(self._outbox)
            self._outbox += data
            if len(self._outbox) > max(self.most, 1 << 16) * 2:
                self.close()
            elif not waiting and not self._write():
                self.loop.watch(self.socket.fileno(), self._write_more, writing=True)

    def _write(self) -> bool:
        try:
            del self._outbox[: self.socket.send(self._outbox)]
        except BlockingIOError:
            pass
        except OSError:
            self._outbox.clear()  # reading will tell that it is closed, after its last words
        return not self._outbox

    def _write_more(self) -> None:
        if self._write():
            self.loop.watch(self.socket.fileno(), self.receive)

    @property
    def sent_all(self) -> bool:
        return not self._outbox or not self.open

    def close(self) -> None:
        if self.open:
            self.open, self.closed_at = False, self.loop.now()
            self.loop.forget(self.socket.fileno())
            self.socket.close()
            self.on_line = len  # it refers back to us, and cycles are seldom collected
