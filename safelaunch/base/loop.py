"""The supervisor's event loop, and `Channel`, a socket that sends and receives lines on it.

Descriptors, timers and threads put callbacks on one queue, and only `Loop.run` takes them off. Code
that must wait is a coroutine (a "task"). Callbacks and other tasks run only while it is suspended
at an `await`, so its data cannot change anywhere else.

Unlike asyncio, this loop has no futures. After each batch of callbacks it resumes every task, and
each checks again the condition that it is waiting for.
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
_RESERVED_DESCRIPTORS = 24  # Connections may not use these, which /proc and reports need.
_WAKEUPS_PER_READ = 4096
_BYTES_PER_READ = 64 * 1024
_DESCRIPTORS_PER_READ = 2
_MOST_READS_TO_DRAIN = 1000


@types.coroutine
def _suspend(deadline: float) -> Generator[float, None, None]:
    """Suspend the task until the next batch of events has been handled, or until the deadline."""
    yield deadline


class Loop:
    """A single-threaded event loop. Only `post`, `wake` and `hurry` are safe in other threads."""

    def __init__(self) -> None:
        # Set when events are very frequent. The loop then pauses to let them collect into batches.
        self.batches = False
        self._selector = selectors.DefaultSelector()
        self._queue: deque[Callback] = deque()
        self._timers: dict[Callback, float] = {}  # each with the time at which it is due
        self._tasks: dict[Task, float] = {}  # each with its deadline; the main one is first
        self._owners: dict[Task, object] = {}
        self._is_urgent = False  # `hurry` has been called since the last `tick`.
        self._clock = 0.0  # the last value of `now`
        self._read_at = time.monotonic()  # when `now` was last called
        # Writing to this pipe interrupts the selector's wait.
        wakeup_reader, self._wakeup_writer = pipe()
        self.watch(wakeup_reader, partial(os.read, wakeup_reader, _WAKEUPS_PER_READ))

    def now(self) -> float:
        """Return the seconds for which this loop has been running, not counting suspensions.

        A long gap between two calls means that we were stopped or starved, and saw nothing. It
        counts as one tick and not as zero, so that timeouts still expire if that keeps happening.
        """
        read_at = time.monotonic()
        gap = read_at - self._read_at
        self._clock += gap if gap <= timings.LONGEST_GAP else timings.TICK
        self._read_at = read_at
        return self._clock

    def watch(self, fd: int, callback: Callback, writing: bool = False) -> None:
        """Call back whenever the descriptor is readable, or with `writing`, writable.

        This replaces any earlier callback for the descriptor.
        """
        self.forget(fd)
        events = selectors.EVENT_WRITE if writing else selectors.EVENT_READ
        self._selector.register(fd, events, callback)

    def forget(self, fd: int) -> None:
        """Stop watching the descriptor, if it is being watched."""
        if fd >= 0 and fd in self._selector.get_map():
            self._selector.unregister(fd)

    def later(self, seconds: float, callback: Callback) -> None:
        """Call back once after `seconds`. A callback that is already scheduled keeps its time."""
        self._timers.setdefault(callback, self.now() + seconds)

    def post(self, callback: Callback) -> None:
        """Queue a callback and wake the loop. Any thread may call this."""
        self._queue.append(callback)
        with suppress(BlockingIOError):  # If the pipe is full, the loop will wake anyway.
            os.write(self._wakeup_writer, b".")

    def wake(self) -> None:
        """Have every waiting task check its condition again. Any thread may call this."""
        self.post(lambda: None)

    def start(self, task: Task, owner: object) -> None:
        """Run a coroutine beside the main one. Its owner must call `cancel_tasks_of` on closing."""
        self._tasks[task] = 0
        self._owners[task] = owner

    def cancel_tasks_of(self, owner: object) -> None:
        """Cancel every task that was started with this owner."""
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
        """Run the loop until `main` returns. Cancel the other tasks, and return its result.

        An error in a callback or in another task is raised in `main`, at its current `await`.
        """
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
        """Run one batch of callbacks, and then resume every task but the main one."""
        if not self._queue:
            self._wait_for_events()
        while self._queue:
            self._queue.popleft()()
        _main, *other_tasks = self._tasks
        for task in other_tasks:
            if task in self._tasks:  # An earlier one may have cancelled it.
                self._resume(task)

    def _resume(self, task: Task) -> None:
        """Run a task until it is next suspended. If it returns or raises, it is forgotten."""
        del self._tasks[task]
        owner = self._owners.pop(task)
        with suppress(StopIteration):
            self._tasks[task] = task.send(None)
            self._owners[task] = owner

    def _wait_for_events(self) -> None:
        """Wait for a descriptor, a timer or a task's deadline, and queue the due callbacks.

        The wait lasts one tick at most. It also ends when a console with a backlog is writable.
        """
        streams = [stream for stream in (console.stdout, console.stderr) if stream.backlog]
        for stream in streams:
            # epoll refuses regular files. One has a backlog only while a thread is writing to it.
            with suppress(PermissionError):
                self.watch(stream.fd, stream.flush, writing=True)
        if self.batches:
            time.sleep(timings.POLL_INTERVAL)
        deadline = min([*self._tasks.values(), *self._timers.values()])
        ready = self._selector.select(min(deadline - self.now(), timings.TICK))
        self._queue.extend(partial(self._if_still_watched, key) for key, _ in ready)
        for stream in streams:
            self.forget(stream.fd)
            self._queue.append(stream.flush)
        due = [callback for callback, at in self._timers.items() if at <= self.now()]
        for callback in due:
            del self._timers[callback]
            self._queue.append(callback)

    def _if_still_watched(self, key: selectors.SelectorKey) -> None:
        """Run a descriptor's callback, unless an earlier one has closed or replaced its watch."""
        if self._selector.get_map().get(key.fd) is key:
            key.data()

    async def wait_for(self, condition: Callback, seconds: float = inf) -> bool:
        """Wait until the condition is true, and return whether that happened within `seconds`.

        The condition is checked after each batch of events.
        """
        deadline = self.now() + seconds
        while not condition():
            await _suspend(deadline)
            if self.now() >= deadline:
                return bool(condition())
        return True

    async def poll(self, condition: Callback, seconds: float) -> bool:
        """Wait like `wait_for`, but poll, for a condition that can change without any event."""
        deadline = self.now() + seconds
        while not condition() and self.now() < deadline:
            await self.sleep(timings.POLL_INTERVAL)
        return bool(condition())

    async def sleep(self, seconds: float) -> None:
        await self.wait_for(lambda: False, seconds)

    def hurry(self) -> None:
        """End the current or next `tick` early, because something needs prompt attention."""
        self.post(self._mark_urgent)

    def _mark_urgent(self) -> None:
        self._is_urgent = True

    async def tick(self, seconds: float) -> None:
        """Sleep between two samples of the ranks: for `seconds`, or until `hurry` is called."""
        await self.wait_for(lambda: self._is_urgent, seconds)
        self._is_urgent = False

    async def in_thread(self, call: Callable[[], T]) -> T:
        """Run a call that may block in a thread, and return its result or raise its error."""
        return cast(T, await self.within(inf, call))

    async def within(
        self, seconds: float, call: Callable[[], T], unless: Callback = lambda: False
    ) -> T | None:
        """Run a call like `in_thread`, but return None after `seconds` or once `unless()` is true.

        The abandoned call goes on running in its thread.
        """
        thread = Background(call, then=self.wake)
        await self.wait_for(lambda: thread.is_done or unless(), seconds)
        if thread.error:
            raise thread.error
        return thread.result


def pipe() -> tuple[int, int]:
    """Return the read end and the write end of a new non-blocking pipe."""
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    return ends


def most_descriptors() -> int:
    """Return this process's limit on open descriptors."""
    soft_limit, _hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft_limit


def accept(listener: socket.socket) -> socket.socket | None:
    """Accept and return the next pending connection, or None if there is none.

    A connection is closed at once if it would use a descriptor that we need for /proc and reports.
    """
    with suppress(OSError):
        while True:
            connection, _address = listener.accept()
            if connection.fileno() <= most_descriptors() - _RESERVED_DESCRIPTORS:
                return connection
            connection.close()
    return None


class Channel:
    """A connection that sends bytes and receives lines on the loop, without ever blocking.

    The channel closes itself if the other end sends a malformed line, sends a line of more than
    `most_bytes`, or leaves too much of our output unread.
    """

    def __init__(self, loop: Loop, connection: socket.socket, most_bytes: int) -> None:
        self.loop = loop
        self.socket = connection
        self.most = most_bytes  # the limit on the length of a received line
        # The owner sets this to handle each line. It may raise `Malformed` to close the channel.
        self.on_line: Callable[[bytes], object] | None = None
        self.open = True
        self.closed_at = 0.0  # by the loop's clock; 0 while the channel is open
        self.was_cut = False  # The network has failed, so the other end may still be running.
        self.fds: list[int] = []  # descriptors that the other end has passed to us
        self._inbox = bytearray()  # the start of a line that has not fully arrived
        self._outbox = bytearray()  # what the socket has not yet accepted
        connection.setblocking(False)
        loop.watch(connection.fileno(), self.receive)

    def receive(self) -> bool:
        """Read once, and handle each complete line. Return whether there may be more to read."""
        try:
            data = self._read() if self.open else b""
        except BlockingIOError:
            return False
        except OSError as error:
            data = b""
            self._note_error(error)
        self._inbox += data
        if b"\n" in data:
            *lines, self._inbox = self._inbox.split(b"\n")
            for line in lines:
                self._handle_line(bytes(line))
        if not data or len(self._inbox) > self.most:
            self.close()
        return self.open

    def _read(self) -> bytes:
        """Read from the socket, and keep any descriptors that come with the data."""
        data, fds, _flags, _address = socket.recv_fds(
            self.socket, _BYTES_PER_READ, _DESCRIPTORS_PER_READ
        )
        self.fds += fds
        return data

    def _note_error(self, error: OSError) -> None:
        """Record a network failure. A `ConnectionError` only means that the other end closed."""
        if not isinstance(error, ConnectionError):
            self.was_cut = True

    def _handle_line(self, line: bytes) -> None:
        """Pass a line to `on_line`. Close the channel on an unexpected, long or malformed line."""
        with suppress(Malformed):
            if self.on_line and len(line) <= self.most:
                self.on_line(line)
                return
        self.close()

    def drain(self) -> None:
        """Handle all lines that have already arrived, such as a process's last before it exited."""
        for _ in range(_MOST_READS_TO_DRAIN):
            if not self.receive():
                return

    def send(self, data: bytes) -> None:
        """Send the data now, or as soon as the socket is writable. A closed channel drops it."""
        if not self.open:
            return
        is_waiting_to_write = bool(self._outbox)
        self._outbox += data
        most_unsent = 2 * max(self.most, _BYTES_PER_READ)
        if len(self._outbox) > most_unsent:
            self.close()
        elif not is_waiting_to_write and not self._write():
            self.loop.watch(self.socket.fileno(), self._write_more, writing=True)

    def _write(self) -> bool:
        """Send as much of the outbox as the socket takes. Return whether the outbox is empty."""
        try:
            sent = self.socket.send(self._outbox)
            del self._outbox[:sent]
        except BlockingIOError:
            pass
        except OSError as error:
            # Do not close yet. `receive` does that, after it has read the other end's last lines.
            self._outbox.clear()
            self._note_error(error)
        return not self._outbox

    def _write_more(self) -> None:
        """Continue sending, and go back to reading once the outbox is empty."""
        if self._write():
            self.loop.watch(self.socket.fileno(), self.receive)

    @property
    def has_delivered(self) -> bool:
        """Whether all data has been sent and, on Linux, acknowledged by the other host.

        A supervisor waits for this before it closes its link, so that its last messages arrive.
        """
        if not self.open or self._outbox:
            return False
        if sys.platform == "linux":
            # TIOCOUTQ gives the number of unacknowledged bytes, as a C int.
            unacknowledged = fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4))
            return not any(unacknowledged)
        return True

    def close(self) -> None:
        if self.open:
            self.open = False
            self.closed_at = self.loop.now()
            self.loop.forget(self.socket.fileno())
            self.socket.close()
            # The handler refers back to this channel, and reference cycles are seldom collected.
            self.on_line = None
