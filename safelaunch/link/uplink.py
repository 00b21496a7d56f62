"""A member's end of the link. It dials until it is through, and again whenever the line drops."""

from __future__ import annotations

import hmac
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ..base import wire
from ..base.loop import Channel, Loop
from ..rendezvous import network
from ..run.group import State
from . import messages
from .invitation import Invitation, nonce, tune
from .messages import Beat, Hello, Signal, Snapshot

_MOST_BYTES = 32_000_000  # the status of a whole job


class Uplink:
    def __init__(self, loop: Loop, hello: Hello, find: Callable[[], Sequence[Invitation]]) -> None:
        self.loop, self._find = loop, find
        self.channel: Channel | None = None
        self.orders: dict[type, Any] = {}
        self.signals: list[Signal] = []
        self.news = self.is_asking = False
        self._standing: dict[type, object] = {Hello: hello}
        self._last: Snapshot | None = None
        self._closed, self._dialling = threading.Event(), False
        self.tend()

    @property
    def is_linked(self) -> bool:
        return bool(self.channel and self.channel.open)

    @property
    def was_linked(self) -> bool:
        return self.channel is not None

    def tend(self) -> None:
        if not self.is_linked and not self._dialling:
            self._dialling = True
            threading.Thread(target=self._dial, daemon=True).start()

    def _dial(self) -> None:
        pause = 0.02
        while not self._closed.is_set():
            for invitation in self._find():
                for address in (
                    (host, port) for host in invitation.hosts for port in invitation.ports
                ):
                    if line := _introduce(invitation, *address):
                        return self.loop.post(lambda: self._connected(line))
            self._closed.wait(pause)
            pause = min(pause * 1.3, 3)

    def _connected(self, line: socket.socket | None) -> None:
        assert line
        self._dialling, self._last, self.news = False, None, True
        if self._closed.is_set():
            return line.close()
        self.channel = Channel(self.loop, line, self._hear, _MOST_BYTES)
        self.channel.send(b"".join(map(messages.encode, self._standing.values())))

    def _hear(self, line: bytes) -> None:
        try:
            message = messages.decode(line)
        except wire.Malformed:
            return
        self.orders[type(message)], self.news = message, True
        if isinstance(message, Signal):
            self.signals.append(message)

    def say(self, message: object, standing: bool = True) -> None:
        if standing:
            self._standing[type(message)] = message
        if self.channel:
            self.channel.send(messages.encode(message))

    def report(self, state: State, host: str, answers: int) -> None:
        snapshot = messages.fold(state, host, answers)
        changed, self._last = snapshot != self._last, snapshot
        self.say(snapshot._replace(now=self.loop.now()) if changed else Beat(), standing=False)

    def leave(self) -> None:
        """Once the leader has read all that we sent."""
        if (
            (channel := self.channel)
            and self.loop.until(lambda: channel.sent_all, 2)
            and channel.open
        ):
            try:
                channel.socket.shutdown(socket.SHUT_WR)
            except OSError:
                return
            self.loop.until(lambda: not channel.open, 2)

    def close(self) -> None:
        self._closed.set()
        if self.channel:
            self.channel.close()


def _introduce(invitation: Invitation, host: str, port: int) -> socket.socket | None:
    try:
        line = network.connect(host, port)
    except (OSError, OverflowError):
        return None
    try:
        line.settimeout(5)
        theirs, ours = line.recv(33, socket.MSG_WAITALL).rstrip(b"\n"), nonce()
        line.sendall(ours + b" " + invitation.proof("member", theirs, ours) + b"\n")
        proof = line.recv(65, socket.MSG_WAITALL).rstrip(b"\n")
        if hmac.compare_digest(proof, invitation.proof("leader", theirs, ours)):
            tune(line)
            return line
    except OSError:
        pass
    line.close()
    return None
