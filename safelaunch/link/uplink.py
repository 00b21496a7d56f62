"""A peer's end of the link. It dials until it is through, and again whenever the link drops."""

from __future__ import annotations

import contextlib
import hmac
import itertools
import socket
from collections.abc import Callable, Sequence
from typing import Any

from ..base import timings, wire
from ..base.loop import Callback, Channel, Loop
from ..model import LinkState, NodeState, Spending
from ..rendezvous import network
from . import messages
from .invitation import Invitation, nonce, tune
from .messages import Beat, Describe, End, Hello, Offer, Snapshot, Start, Status, Watch

Finder = Callable[[], Sequence[Invitation]]
OnSignal = Callable[[int, bool], None]
_MOST_BYTES = 32_000_000  # the status of a whole job


class Uplink:
    def __init__(self, loop: Loop, hello: Hello, find: Finder, on_signal: OnSignal) -> None:
        self.loop, self._find, self._on_signal = loop, find, on_signal
        self.state = LinkState.DIALLING
        self.fallback: list[Invitation] = []  # for where none can be found
        self.offer: Offer | None = None  # These are the leader's latest orders.
        self.start: Start | None = None
        self.layout: messages.Layout | None = None
        self.watch = Watch()
        self.describe: Describe | None = None
        self.end: End | None = None
        self.claims: dict[str, int] = {}
        self._status: Status | None = None
        self._is_asking = False
        self._channel: Channel | None = None
        self._standing: dict[type, object] = {Hello: hello}  # said again over a new connection
        self._last: Snapshot | None = None
        self._task = self._keep_linked()
        loop.start(self._task)

    @property
    def is_linked(self) -> bool:
        return bool(self._channel and self._channel.open)

    async def _keep_linked(self) -> None:
        pause = timings.POLL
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
                self.state, pause = LinkState.DROPPED, timings.POLL
                await self.loop.sleep(timings.TICK)  # A leader that has turned us away would again.

    def _dial(self) -> socket.socket | None:
        for invitation in (*self._find(), *self.fallback):
            for host, port in itertools.product(invitation.hosts, invitation.ports):
                if connection := introduce(invitation, host, port):
                    return connection
        return None

    def _hear(self, line: bytes) -> None:
        try:
            message = messages.decode(line)
        except wire.Malformed:
            return
        if isinstance(message, Offer):
            self.offer = message
        elif isinstance(message, Start):
            self.start = message
        elif isinstance(message, messages.Layout):
            self.layout = message
        elif isinstance(message, Watch):
            self.watch = message
        elif isinstance(message, Describe):
            self.describe = message
        elif isinstance(message, Status):
            self._status = message
        elif isinstance(message, messages.Claim):
            self.claims[message.digest] = message.rank
        elif isinstance(message, messages.Signal):
            self._on_signal(*message)
        elif isinstance(message, messages.Degraded):
            self.state = LinkState.LEADER_DEGRADED
        elif isinstance(message, End) and self.state is LinkState.LINKED:
            self.state, self.end = LinkState.TOLD_TO_END, message
        self.loop.hurry()

    def say(self, message: object, standing: bool = True) -> None:
        if standing:
            self._standing[type(message)] = message
        if self._channel:
            self._channel.send(messages.encode(message))

    def claim(self, digest: str, rank: int) -> None:
        self.say(messages.Claim(digest, rank), standing=False)

    def degrade(self) -> None:
        self.say(messages.Degraded())

    def report(self, state: NodeState, host: str, answers: int = 0) -> None:
        snapshot = messages.fold(state, host, answers)
        changed, self._last = snapshot != self._last, snapshot
        self.say(snapshot._replace(now=self.loop.now()) if changed else Beat(), standing=changed)

    def tell_spending(self, ranks: tuple[Spending, ...]) -> None:
        if ranks:
            self.say(messages.Spent(ranks), standing=False)

    def status(self) -> dict[str, Any] | None:
        """The first call asks the leader, and a later one gives its answer."""
        if answer := self._status:
            self._status, self._is_asking = None, False
            return answer.reply
        if not self._is_asking:
            self._is_asking = True
            self.say(messages.Ask(), standing=False)
        return None

    async def wait_for_end(self) -> None:
        await self.loop.wait_for(lambda: self.end or not self.is_linked, timings.LEADER_DECIDES)

    async def confirm_end(self, grace: float) -> None:
        """Our exit may make the launcher kill the leader, so we stay until it has reported."""
        self.say(messages.Ended())
        await self.loop.wait_for(lambda: not self.is_linked, grace + timings.LEADER_REPORTS)

    async def leave(self, gives_up: Callback) -> None:
        """Returns once the leader has read all that we sent. A link that is cut may come back."""

        def is_told() -> bool:
            channel = self._channel
            is_gone = not channel or not (channel.open or channel.was_cut)
            return is_gone or bool((channel and channel.has_delivered) or gives_up())

        deadline = self.loop.now() + timings.NETWORK_RETURNS
        while not is_told() and self.loop.now() < deadline:
            await self.loop.sleep(timings.POLL)
        self.loop.cancel(self._task)
        if channel := self._channel:
            with contextlib.suppress(OSError):
                channel.socket.shutdown(socket.SHUT_WR)
                await self.loop.wait_for(lambda: not channel.open, timings.LEADER_READS)

    def close(self) -> None:
        self.loop.cancel(self._task)
        if self._channel:
            self._channel.close()


def introduce(invitation: Invitation, host: str, port: int) -> socket.socket | None:
    try:
        connection = network.connect(host, port)
    except (OSError, OverflowError):
        return None
    with contextlib.suppress(OSError):
        connection.settimeout(timings.HANDSHAKE)
        theirs, ours = connection.recv(33, socket.MSG_WAITALL).rstrip(b"\n"), nonce()
        connection.sendall(ours + b" " + invitation.proof("peer", theirs, ours) + b"\n")
        proof = connection.recv(65, socket.MSG_WAITALL).rstrip(b"\n")
        if hmac.compare_digest(proof, invitation.proof("leader", theirs, ours)):
            tune(connection)
            return connection
    connection.close()
    return None
