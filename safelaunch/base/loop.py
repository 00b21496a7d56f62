"""The supervisor's one queue of events, and the sockets that feed it lines of text.

Descriptors, timers and threads put callbacks on the queue, and `Loop.run` alone takes them off.
Logic that must wait is a coroutine: at an `await` it gives way to the loop, and nowhere else does
anything change under it.
"""

from __future__ import annotations

import fcntl
import os
import resource
import selectors
import socket
import sys
import termios
import time
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import inf
from typing import Any, cast

from . import console, timings
from .blocking import Background
from .iterables import T
from .types import Callback
from .wire import Malformed

Task = Coroutine[Any, Any, Any]
_KEPT_FREE = 24


@types.coroutine
def _give_way(deadline: float) -> Generator[float, None, None]:
    """Resumes once the queue has next been emptied, which it is by the deadline."""
    yield deadline


class Loop:
    def __init__(self) -> None:
        self.batches = False  # It lets events pile up for a moment, since there are very many.
        self._selector = selectors.DefaultSelector()
        self._queue: deque[Callback] = deque()
        self._timers: dict[Callback, float] = {}
        self._tasks: dict[Task, float] = {}  # each with its deadline; the main one is first
        self._owners: dict[Task, object] = {}
        self._is_urgent = False
        self._clock = 0.0
        self._read_at = time.monotonic()
        wakes, self._waker = pipe()
        self.watch(wakes, partial(os.read, wakes, 4096))

    def now(self) -> float:
        """Seconds that we have spent watching. A gap counts as a tick, so limits still run out."""
        read_at = time.monotonic()
        gap = read_at - self._read_at
        self._clock += gap if gap <= timings.LONGEST_GAP else timings.TICK
        self._read_at = read_at
        return self._clock

    def watch(self, fd: int, callback: Callback, writing: bool = False) -> None:
        self.forget(fd)
        events = selectors.EVENT_WRITE if writing else selectors.EVENT_READ
        self._selector.register(fd, events, callback)

    def forget(self, fd: int) -> None:
        if fd >= 0 and fd in self._selector.get_map():
            self._selector.unregister(fd)

    def later(self, seconds: float, callback: Callback) -> None:
        """A callback that is due already keeps its time."""
        self._timers.setdefault(callback, self.now() + seconds)

    def post(self, callback: Callback) -> None:
        """Put it on the queue, from any thread."""
        self._queue.append(callback)
        with suppress(BlockingIOError):  # A full pipe wakes the loop as well.
            os.write(self._waker, b".")

    def wake(self) -> None:
        """Have every waiting task check its condition again. Any thread may call this."""
        self.post(lambda: None)

    def start(self, task: Task, owner: object) -> None:
        """Run a coroutine beside the main one. Its owner must call `cancel_tasks_of` on closing."""
        self._tasks[task] = 0
        self._owners[task] = owner

    def cancel_tasks_of(self, owner: object) -> None:
        for task in [task for task, its_owner in self._owners.items() if its_owner is owner]:
            self._cancel(task)

    def _cancel(self, task: Task) -> None:
        self._tasks.pop(task, None)
        self._owners.pop(task, None)
        task.close()

    @contextmanager
    def beside(self, task: Task) -> Iterator[None]:
        """Run a coroutine beside the main one, until the `with` block ends."""
        self.start(task, owner=task)
        try:
            yield
        finally:
            self._cancel(task)

    def run(self, main: Coroutine[Any, Any, T]) -> T:
        """An error in a callback or in another task is raised in `main`, where it waits."""
        assert not self._tasks, "nothing may run the loop from inside it"
        self.start(main, owner=self)
        try:
            while True:
                try:
                    self._handle_events()
                except Exception as error:
                    self._tasks[main] = main.throw(error)
                else:
                    self._tasks[main] = main.send(None)
        except StopIteration as end:
            return cast(T, end.value)
        finally:
            for task in list(self._tasks):
                self._cancel(task)

    def _handle_events(self) -> None:
        if not self._queue:
            self._wait_for_events()
        while self._queue:
            self._queue.popleft()()
        for task in list(self._tasks)[1:]:
            if task in self._tasks:  # An earlier one may have cancelled it.
                self._resume(task)

    def _resume(self, task: Task) -> None:
        del self._tasks[task]
        owner = self._owners.pop(task)
        with suppress(StopIteration):
            self._tasks[task] = task.send(None)
            self._owners[task] = owner

    def _wait_for_events(self) -> None:
        streams = [stream for stream in (console.stdout, console.stderr) if stream.backlog]
        for stream in streams:
            with suppress(PermissionError):  # A thread is writing to a regular file.
                self.watch(stream.fd, stream.flush, writing=True)
        if self.batches:
            time.sleep(timings.POLL_INTERVAL)
        deadline = min([*self._tasks.values(), *self._timers.values()])
        ready = self._selector.select(min(deadline - self.now(), timings.TICK))
        self._queue.extend(partial(self._if_still_watched, key) for key, _ in ready)
        for stream in streams:
            self.forget(stream.fd)
            self._queue.append(stream.flush)
        for callback in [callback for callback, at in self._timers.items() if at <= self.now()]:
            del self._timers[callback]
            self._queue.append(callback)

    def _if_still_watched(self, key: selectors.SelectorKey) -> None:
        if self._selector.get_map().get(key.fd) is key:  # An earlier callback may have closed it.
            key.data()

    async def wait_for(self, condition: Callback, seconds: float = inf) -> bool:
        """Says whether the condition held in time. It is tried after each batch of events."""
        deadline = self.now() + seconds
        while not condition():
            await _give_way(deadline)
            if self.now() >= deadline:
                return bool(condition())
        return True

    async def poll(self, condition: Callback, seconds: float) -> bool:
        """As `wait_for`, for what no event announces."""
        deadline = self.now() + seconds
        while not condition() and self.now() < deadline:
            await self.sleep(timings.POLL_INTERVAL)
        return bool(condition())

    async def sleep(self, seconds: float) -> None:
        await self.wait_for(lambda: False, seconds)

    def hurry(self) -> None:
        """Something has happened that should not wait for the next tick."""
        self.post(partial(setattr, self, "_is_urgent", True))

    async def tick(self, seconds: float) -> None:
        await self.wait_for(lambda: self._is_urgent, seconds)
        self._is_urgent = False

    async def in_thread(self, call: Callable[[], T]) -> T:
        """The way to make any call that may block."""
        return cast(T, await self.within(inf, call))

    async def within(
        self, seconds: float, call: Callable[[], T], unless: Callback = lambda: False
    ) -> T | None:
        """As `in_thread`, but a call that is late or no longer wanted is left, and gives None."""
        thread = Background(call, then=self.wake)
        await self.wait_for(lambda: thread.is_done or unless(), seconds)
        if thread.error:
            raise thread.error
        return thread.result


def pipe() -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    return ends


def most_descriptors() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def accept(listener: socket.socket) -> socket.socket | None:
    """The next connection, unless it would take a descriptor that we need for /proc and reports."""
    with suppress(OSError):
        while (connection := listener.accept()[0]).fileno() > most_descriptors() - _KEPT_FREE:
            connection.close()
        return connection
    return None


class Channel:
    """Never blocks. It closes on a peer that talks nonsense, or sends or leaves unread too much."""

    def __init__(self, loop: Loop, connection: socket.socket, most_bytes: int) -> None:
        self.loop, self.socket, self.most = loop, connection, most_bytes
        self.on_line: Callable[[bytes], object] | None = None
        self.open = True
        self.closed_at = 0.0
        self.was_cut = False  # The network has failed, so the other end may still be there.
        self.fds: list[int] = []  # that the other end has handed over
        self._inbox = bytearray()
        self._outbox = bytearray()
        connection.setblocking(False)
        loop.watch(connection.fileno(), self.receive)

    def receive(self) -> bool:
        try:
            data, fds = socket.recv_fds(self.socket, 1 << 16, 2)[:2] if self.open else (b"", [])
            self.fds += fds
        except BlockingIOError:
            return False
        except OSError as error:
            data = b""
            self.was_cut |= not isinstance(error, ConnectionError)
        self._inbox += data
        if b"\n" in data:
            *lines, self._inbox = self._inbox.split(b"\n")
            for line in lines:
                self._hand_on(bytes(line))
        if not data or len(self._inbox) > self.most:
            self.close()
        return self.open

    def _hand_on(self, line: bytes) -> None:
        with suppress(Malformed):
            if self.on_line and len(line) <= self.most:
                self.on_line(line)
                return
        self.close()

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
        except OSError as error:
            self._outbox.clear()  # Reading will tell that it is closed, after its last lines.
            self.was_cut |= not isinstance(error, ConnectionError)
        return not self._outbox

    def _write_more(self) -> None:
        if self._write():
            self.loop.watch(self.socket.fileno(), self.receive)

    @property
    def has_delivered(self) -> bool:
        """The host at the other end has acknowledged all that was sent."""
        if not self.open or self._outbox:
            return False
        return sys.platform != "linux" or not any(
            fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4))
        )

    def close(self) -> None:
        if self.open:
            self.open = False
            self.closed_at = self.loop.now()
            self.loop.forget(self.socket.fileno())
            self.socket.close()
            self.on_line = None  # It refers back to us, and cycles are seldom collected.
