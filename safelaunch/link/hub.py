"""The leader's end of the link."""

from __future__ import annotations

import hmac
import math
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any

from ..base import timings, wire
from ..base.loop import Channel, Loop, accept, most_descriptors
from ..model import Inquiry, NodeState, Spending
from ..rendezvous import network
from . import messages
from .invitation import Invitation, nonce, tune
from .messages import Degraded, Ended, Hello, Offer, Snapshot, Start, Tried

_STRANGERS_MAY_SEND, _PEERS_MAY_SEND = 256, 8_000_000  # bytes in a line
_MOST_STRANGERS, _STRANGERS_SHARE = 2048, 1 / 8  # of our descriptors
_MANY_PEERS = 100
_BEAT = messages.encode(messages.Beat()).strip()


class PeerState(Enum):
    PREPARING = auto()  # It has yet to report on any rank.
    WATCHING = auto()
    DEGRADED = auto()
    ENDED = auto()  # Its ranks are gone, as ordered.


class Peer:
    """Another supervisor of the job, as the leader knows it."""

    def __init__(self, channel: Channel, hello: Hello) -> None:
        self.channel, self.hello = channel, hello
        self.state, self.node = PeerState.PREPARING, NodeState()
        self.spending: tuple[Spending, ...] = ()
        self.heard_at = channel.loop.now()
        self.described = 0  # the serial of the last Describe that it has answered

    @property
    def is_done(self) -> bool:
        return self.node.code is not None or not self.channel.open

    @property
    def has_ended(self) -> bool:
        return self.state is PeerState.ENDED or not self.channel.open

    @property
    def is_degraded(self) -> bool:
        return self.state is PeerState.DEGRADED

    def may_return(self, now: float) -> bool:
        """A link that has dropped may be dialled again, and its ranks may yet succeed."""
        seconds = timings.NETWORK_RETURNS if self.channel.was_cut else timings.PEER_LOST
        return self.node.code is None and now - self.channel.closed_at < seconds

    def silence(self, now: float) -> float:
        return now - self.heard_at if self.channel.open else math.inf


class Hub:
    def __init__(self, loop: Loop, job: str, token: str = "", ports: Sequence[int] = ()) -> None:
        self.loop = loop
        self.peers: dict[int, Peer] = {}
        self.askers: list[Channel] = []  # for `safelaunch status` on their node
        self.offered: Offer | None = None  # These four are the negotiation's.
        self.tried: dict[int, Tried] = {}
        self.offer: Offer | None = None
        self.start: Start | None = None
        self.claims: dict[str, int] = {}
        self._standing: dict[type, object] = {}  # orders, for a peer that links later
        self._serial = 0
        self._strangers: dict[Channel, float] = {}
        self._listeners: list[socket.socket] = []
        self._invitations: list[Invitation] = []
        hosts = (*network.own_addresses(), "localhost", "::1", os.uname().nodename)
        self.invitation = self.admit(
            Invitation(hosts, tuple(ports), token or nonce().decode(), job)
        )

    def admit(self, invitation: Invitation) -> Invitation:
        """Listen for those who hold it. Gives it back with the port that could be had."""
        self._listeners.append(listener := _listen(invitation.ports))
        self._invitations.append(invitation)
        listener.setblocking(False)
        self.loop.watch(listener.fileno(), partial(self._accept, listener))
        return invitation._replace(ports=(listener.getsockname()[1],))

    def _accept(self, listener: socket.socket) -> None:
        self._turn_strangers_away()
        if connection := accept(listener):
            tune(connection)
            challenge, channel = nonce(), Channel(self.loop, connection, _STRANGERS_MAY_SEND)
            channel.on_line = partial(self._challenge, channel, challenge)
            self._strangers[channel] = self.loop.now()
            channel.send(challenge + b"\n")

    def _turn_strangers_away(self) -> None:
        """The oldest go first. A peer that is turned away among them dials again."""
        most = min(_MOST_STRANGERS, most_descriptors() * _STRANGERS_SHARE)
        for channel, since in list(self._strangers.items()):
            may_stay = channel.open and self.loop.now() - since < timings.STRANGER_MAY_STAY
            if may_stay and len(self._strangers) < most:
                break
            self._turn_away(channel)
        self.loop.later(timings.STRANGER_MAY_STAY, self._turn_strangers_away)

    def _turn_away(self, channel: Channel) -> None:
        self._strangers.pop(channel, None)
        channel.close()

    def _challenge(self, channel: Channel, ours: bytes, line: bytes) -> None:
        theirs, _, proof = line.partition(b" ")
        proofs = ((each, each.proof("peer", ours, theirs)) for each in self._invitations)
        if not (held := [each for each, right in proofs if hmac.compare_digest(proof, right)]):
            return self._turn_away(channel)
        self._strangers.pop(channel, None)
        channel.most, channel.on_line = _PEERS_MAY_SEND, partial(self._greet, channel)
        channel.send(held[0].proof("leader", ours, theirs) + b"\n")

    def _greet(self, channel: Channel, line: bytes) -> None:
        hello = None
        with suppress(wire.Malformed):
            hello = messages.decode(line)
        if not isinstance(hello, Hello):
            return channel.close()
        peer = Peer(channel, hello)
        if old := self.peers.get(hello.supervisor):
            if old.channel.open and old.hello.instance != hello.instance:
                return channel.close()  # Another process claims a place that is taken.
            old.channel.close()
            peer.node = old.node
        self.peers[hello.supervisor], channel.on_line = peer, partial(self._hear, peer)
        self.loop.batches = len(self.peers) > _MANY_PEERS
        channel.send(b"".join(map(messages.encode, self._standing.values())))

    def _hear(self, peer: Peer, line: bytes) -> None:
        peer.heard_at = self.loop.now()
        try:
            message = None if line == _BEAT else messages.decode(line)
            if isinstance(message, Snapshot):
                self._take_snapshot(peer, message)
        except wire.Malformed:
            return peer.channel.close()
        if isinstance(message, (Offer, Tried)):
            self.say(message, peer.hello.supervisor)
        elif isinstance(message, (Degraded, Ended)):
            peer.state = PeerState.ENDED if isinstance(message, Ended) else PeerState.DEGRADED
        elif isinstance(message, messages.Spent):
            peer.spending = message.ranks
        elif isinstance(message, messages.Claim):
            peer.channel.send(
                messages.encode(message._replace(rank=self.claims.setdefault(*message)))
            )
        elif isinstance(message, messages.Ask):
            self.askers.append(peer.channel)
            self.loop.hurry()

    def _take_snapshot(self, peer: Peer, snapshot: Snapshot) -> None:
        peer.node = node = messages.unfold(snapshot, peer.heard_at)
        peer.described = snapshot.answers
        if peer.state is PeerState.PREPARING:
            peer.state = PeerState.WATCHING
        if node.code is not None or node.stopping or any(r.condition.code for r in node.ranks):
            self.loop.hurry()

    def say(self, message: Offer | Tried, supervisor: int = 0) -> None:
        """A leader that starts ranks takes part in the negotiation, as supervisor 0."""
        if isinstance(message, Offer):
            self.offered = message
        else:
            self.tried[supervisor] = message
        self.loop.post(lambda: None)  # The task that negotiates must see it.

    def order(self, message: object, standing: bool = True) -> None:
        if standing and self._standing.get(type(message)) == message:
            return
        if standing:
            self._standing[type(message)] = message
        line = messages.encode(message)
        for peer in self.peers.values():
            peer.channel.send(line)

    def watch(self, shares_fate: bool) -> None:
        self.order(messages.Watch(shares_fate))

    def signal(self, number: int, only_we_got_it: bool = False) -> None:
        self.order(messages.Signal(number, only_we_got_it), standing=False)

    def degrade(self) -> None:
        self.order(Degraded())

    def answer(self, status: dict[str, Any]) -> None:
        while self.askers:
            self.askers.pop().send(messages.encode(messages.Status(status)))

    def describe(self, peers: list[Peer], inquiry: Inquiry) -> list[Peer]:
        """Gives those from whom an answer is due."""
        self._serial += 1
        if asked := [peer for peer in peers if peer.state is PeerState.WATCHING]:
            self.order(messages.Describe(self._serial, inquiry), standing=False)
        return asked

    def have_described(self, peers: Sequence[Peer]) -> bool:
        return all(peer.is_done or peer.described == self._serial for peer in peers)

    def close(self) -> None:
        self.loop.batches = False
        for listener in self._listeners:
            self.loop.forget(listener.fileno())
            listener.close()
        for channel in (*self._strangers, *(peer.channel for peer in self.peers.values())):
            channel.drain()  # Unread bytes would reset the connection, and our last order with it.
            channel.close()


def _listen(ports: Sequence[int]) -> socket.socket:
    for port in ports:
        with suppress(OSError):
            return network.listen(port)
    return network.listen()
