"""A peer's end of the link. It dials until it is through, and again whenever the link drops."""

from __future__ import annotations

import hmac
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product

from ..base import timings
from ..base.loop import Channel, Loop
from ..base.types import Callback, Json
from ..model import LinkState, NodeState
from ..rendezvous import network
from . import messages
from .invitation import Invitation, nonce, tune
from .messages import (
    Ask,
    Beat,
    Claim,
    Degraded,
    Describe,
    Description,
    End,
    Ended,
    Hello,
    Layout,
    Offer,
    Signal,
    Snapshot,
    Start,
    Status,
    Watch,
)

Finder = Callable[[], Sequence[Invitation]]
OnSignal = Callable[[int, bool, bool], object]  # as the fields of a Signal
_MOST_BYTES = 32_000_000  # the status of a whole job


class Uplink:
    def __init__(self, loop: Loop, hello: Hello, find: Finder, on_signal: OnSignal) -> None:
        self.loop, self._find, self._on_signal = loop, find, on_signal
        self.state = LinkState.DIALLING
        self.fallback: list[Invitation] = []  # for where none can be found
        # The leader's latest orders are each named after their kind.
        self.offer: Offer | None = None
        self.start: Start | None = None
        self.layout: Layout | None = None
        self.watch = Watch()
        self.describe: Describe | None = None
        self.end: End | None = None
        self.claims: dict[str, int] = {}
        self.status: Status | None = None
        self._is_asking = False
        self._host = hello.host
        self._channel: Channel | None = None
        self._standing: dict[type, object] = {Hello: hello}  # said again over a new connection
        self._last: Snapshot | None = None
        loop.start(self._keep_linked(), owner=self)

    @property
    def is_linked(self) -> bool:
        return bool(self._channel and self._channel.open)

    async def _keep_linked(self) -> None:
        pause = timings.POLL_INTERVAL
        while self.state in (LinkState.DIALLING, LinkState.DROPPED):
            if not (connection := await self.loop.in_thread(self._dial)):
                await self.loop.sleep(pause)
                pause = min(pause * 1.3, timings.LONGEST_REDIAL)
                continue
            self._channel = Channel(self.loop, connection, _MOST_BYTES)
            self._channel.on_line = self._hear
            self._channel.send(b"".join(map(messages.encode, self._standing.values())))
            self.state, self._last, self._is_asking = LinkState.LINKED, None, False
            self.loop.hurry()
            await self.loop.wait_for(lambda: not self.is_linked)
            if self.state is LinkState.LINKED:
                self.state = LinkState.DROPPED
                pause = timings.POLL_INTERVAL
                await self.loop.sleep(timings.TICK)  # A leader that has turned us away would again.

    def _dial(self) -> socket.socket | None:
        for invitation in (*self._find(), *self.fallback):
            for host, port in product(invitation.hosts, invitation.ports):
                if connection := introduce(invitation, host, port):
                    return connection
        return None

    def _hear(self, line: bytes) -> None:
        message = messages.decode(line)
        if isinstance(message, (Offer, Start, Layout, Watch, Describe, Status)):
            setattr(self, type(message).__name__.lower(), message)
        elif isinstance(message, Claim):
            self.claims[message.digest] = message.rank
        elif isinstance(message, Signal):
            self._on_signal(*message)
        elif isinstance(message, Degraded):
            self.state = LinkState.LEADER_DEGRADED
        elif isinstance(message, End) and self.state is LinkState.LINKED:
            self.state = LinkState.TOLD_TO_END
            self.end = message
        self.loop.hurry()

    def say(self, message: object) -> None:
        if isinstance(message, messages.STANDING):
            self._standing[type(message)] = message
        if self._channel:
            self._channel.send(messages.encode(message))

    def send_description(self, serial: int, state: NodeState) -> None:
        snapshot = messages.fold(state, self._host)._replace(now=self.loop.now())
        self.say(Description(serial, snapshot))

    def report(self, state: NodeState) -> None:
        snapshot = messages.fold(state, self._host)
        changed = snapshot != self._last
        self._last = snapshot
        self.say(snapshot._replace(now=self.loop.now()) if changed else Beat())

    def ask_for_status(self, with_stacks: bool) -> Json | None:
        """The first call asks the leader, and a later one gives its answer."""
        if answer := self.status:
            self.status = None
            self._is_asking = False
            return answer.reply
        if not self._is_asking:
            self._is_asking = True
            self.say(Ask(with_stacks))
        return None

    async def confirm_end(self, grace: float) -> None:
        """Our exit may make the launcher kill the leader, so we stay until it has reported."""
        self.say(Ended())
        seconds = grace + timings.LEADER_REPORTS
        if self.end and self.end.again:  # The leader may be waiting for another node's ranks.
            seconds += timings.MEMORY_IS_RELEASED
        await self.loop.wait_for(lambda: not self.is_linked, seconds)

    async def leave(self, gives_up: Callback) -> None:
        """Returns once the leader has read all that we sent. A link that is cut may come back."""

        def is_told() -> object:
            channel = self._channel
            may_hear = channel and (channel.open or channel.was_cut) and not channel.has_delivered
            return not may_hear or gives_up()

        await self.loop.poll(is_told, timings.NETWORK_RETURNS)
        self.loop.cancel_tasks_of(self)
        if channel := self._channel:
            with suppress(OSError):
                channel.socket.shutdown(socket.SHUT_WR)
                await self.loop.wait_for(lambda: not channel.open, timings.LEADER_READS)

    def close(self) -> None:
        self.loop.cancel_tasks_of(self)
        if self._channel:
            self._channel.close()


def introduce(invitation: Invitation, host: str, port: int) -> socket.socket | None:
    try:
        connection = network.connect(host, port)
    except (OSError, OverflowError):
        return None
    with suppress(OSError):
        connection.settimeout(timings.HANDSHAKE)
        theirs = connection.recv(33, socket.MSG_WAITALL).rstrip(b"\n")
        ours = nonce()
        connection.sendall(ours + b" " + invitation.proof("peer", theirs, ours) + b"\n")
        proof = connection.recv(65, socket.MSG_WAITALL).rstrip(b"\n")
        if hmac.compare_digest(proof, invitation.proof("leader", theirs, ours)):
            tune(connection)
            return connection
    connection.close()
    return None
