"""Lines of text over a socket."""

from __future__ import annotations

import socket
from collections.abc import Callable

from .loop import Loop


class Channel:
    """Never blocks, and closes on a peer that sends or leaves unread too much."""

    def __init__(self, loop: Loop, connection: socket.socket, most_bytes: int) -> None:
        self.loop, self.socket, self.most = loop, connection, most_bytes
        self.on_line: Callable[[bytes], object] | None = None
        self.open, self.closed_at = True, 0.0
        self._inbox, self._outbox = bytearray(), bytearray()
        connection.setblocking(False)
        loop.watch(connection.fileno(), self.receive)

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
                if self.on_line and len(line) <= self.most:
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
            self._outbox.clear()  # Reading will tell that it is closed, after its last lines.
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
            self.on_line = None  # It refers back to us, and cycles are seldom collected.
