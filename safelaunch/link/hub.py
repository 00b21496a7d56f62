"""The leader's end of the link."""

from __future__ import annotations

import hmac
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from math import inf

from ..base import timings
from ..base.loop import Channel, Loop, accept, most_descriptors
from ..base.types import Json
from ..model import DetailRequest, NodeState, ProfileSummary, WeightChecks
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
    Ended,
    Hello,
    Offer,
    Profiles,
    Snapshot,
    Start,
    Status,
    Tried,
)

_STRANGERS_MAY_SEND, _PEERS_MAY_SEND = 256, 8_000_000  # bytes in a line
_MOST_STRANGERS = 2048
_STRANGERS_SHARE = 1 / 8  # of our descriptors
_MANY_PEERS = 100
_BEAT = messages.encode(Beat()).strip()


class PeerState(Enum):
    PREPARING = auto()  # It has yet to report on any rank.
    WATCHING = auto()
    DEGRADED = auto()
    ENDED = auto()  # Its ranks are gone, as ordered.


class Peer:
    """Another supervisor of the job, as the leader knows it."""

    def __init__(self, channel: Channel, hello: Hello) -> None:
        self.channel = channel
        self.hello = hello
        self.state = PeerState.PREPARING
        self.node = NodeState()
        self.profiles: tuple[ProfileSummary, ...] = ()
        self.heard_at = channel.loop.now()
        self.description: NodeState | None = None  # its answer to the latest Describe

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
        return now - self.heard_at if self.channel.open else inf


class Hub:
    def __init__(self, loop: Loop, job: str, token: str = "", ports: Sequence[int] = ()) -> None:
        self.loop = loop
        self.peers: dict[int, Peer] = {}
        self.askers: dict[Channel, bool] = {}  # for `status` on their node, and if with --stacks
        self.offered: Offer | None = None  # These four are the negotiation's.
        self.tried: dict[int, Tried] = {}
        self.offer: Offer | None = None
        self.start: Start | None = None
        self.weight_checks: list[WeightChecks] = []  # that the leader has yet to look at
        self.claims: dict[str, int] = {}
        self._standing: dict[type, object] = {}  # orders, for a peer that links later
        self._serial = 0
        self._strangers: dict[Channel, float] = {}
        self._invitations: dict[socket.socket, Invitation] = {}  # by their listeners
        hosts = (*network.own_addresses(), "localhost", "::1", os.uname().nodename)
        self.invitation = self.admit(
            Invitation(hosts, tuple(ports), token or nonce().decode(), job)
        )

    def admit(self, invitation: Invitation) -> Invitation:
        """Listen for those who hold it. Gives it back with the port that could be had."""
        listener = _listen(invitation.ports)
        self._invitations[listener] = invitation
        listener.setblocking(False)
        self.loop.watch(listener.fileno(), partial(self._accept, listener))
        return invitation._replace(ports=(listener.getsockname()[1],))

    def _accept(self, listener: socket.socket) -> None:
        self._turn_strangers_away()
        if connection := accept(listener):
            tune(connection)
            challenge = nonce()
            channel = Channel(self.loop, connection, _STRANGERS_MAY_SEND)
            channel.on_line = partial(
                self._challenge, channel, self._invitations[listener], challenge
            )
            self._strangers[channel] = self.loop.now()
            channel.send(challenge + b"\n")
            self.loop.later(timings.STRANGER_MAY_STAY, self._turn_strangers_away)

    def _turn_strangers_away(self) -> None:
        """The oldest go first. A peer that is turned away among them dials again."""
        most = min(_MOST_STRANGERS, most_descriptors() * _STRANGERS_SHARE)
        for channel, since in list(self._strangers.items()):
            may_stay = channel.open and self.loop.now() - since < timings.STRANGER_MAY_STAY
            if may_stay and len(self._strangers) < most:
                break
            del self._strangers[channel]
            channel.close()
        if self._strangers:
            self.loop.later(timings.STRANGER_MAY_STAY, self._turn_strangers_away)

    def _challenge(
        self, channel: Channel, invitation: Invitation, ours: bytes, line: bytes
    ) -> None:
        theirs, _, proof = line.partition(b" ")
        self._strangers.pop(channel, None)
        if not hmac.compare_digest(proof, invitation.proof("peer", ours, theirs)):
            return channel.close()
        channel.most = _PEERS_MAY_SEND
        channel.on_line = partial(self._greet, channel)
        channel.send(invitation.proof("leader", ours, theirs) + b"\n")

    def _greet(self, channel: Channel, line: bytes) -> None:
        if not isinstance(hello := messages.decode(line), Hello):
            return channel.close()
        peer = Peer(channel, hello)
        if old := self.peers.get(hello.supervisor):
            if old.channel.open and old.hello.instance != hello.instance:
                return channel.close()  # Another process claims a place that is taken.
            old.channel.close()
            peer.node = old.node
        self.peers[hello.supervisor] = peer
        channel.on_line = partial(self._hear, peer)
        self.loop.batches = len(self.peers) > _MANY_PEERS
        channel.send(b"".join(map(messages.encode, self._standing.values())))

    def _hear(self, peer: Peer, line: bytes) -> None:
        peer.heard_at = self.loop.now()
        message = None if line == _BEAT else messages.decode(line)
        if isinstance(message, Snapshot):
            self._take_snapshot(peer, message)
        elif isinstance(message, Description) and message.serial == self._serial:
            peer.description = messages.unfold(message.snapshot, peer.heard_at)
        elif isinstance(message, (Offer, Tried)):
            self.say(message, peer.hello.supervisor)
        elif isinstance(message, (Degraded, Ended)):
            peer.state = PeerState.ENDED if isinstance(message, Ended) else PeerState.DEGRADED
        elif isinstance(message, Profiles):
            peer.profiles = message.ranks
        elif isinstance(message, WeightChecks):
            self.weight_checks.append(message)
        elif isinstance(message, Claim):
            peer.channel.send(
                messages.encode(message._replace(rank=self.claims.setdefault(*message)))
            )
        elif isinstance(message, Ask):
            self.askers[peer.channel] = message.with_stacks
            self.loop.hurry()

    def _take_snapshot(self, peer: Peer, snapshot: Snapshot) -> None:
        peer.node = node = messages.unfold(snapshot, peer.heard_at)
        if peer.state is PeerState.PREPARING:
            peer.state = PeerState.WATCHING
        if node.code is not None or node.stopping or any(r.code for r in node.ranks):
            self.loop.hurry()

    def say(self, message: Offer | Tried, supervisor: int = 0) -> None:
        """A leader that starts ranks takes part in the negotiation, as supervisor 0."""
        if isinstance(message, Offer):
            self.offered = message
        else:
            self.tried[supervisor] = message
        self.loop.wake()  # The task that negotiates must see it.

    def order(self, message: object) -> None:
        if isinstance(message, messages.STANDING):
            if self._standing.get(type(message)) == message:
                return
            self._standing[type(message)] = message
        line = messages.encode(message)
        for peer in self.peers.values():
            peer.channel.send(line)

    def answer(self, status: Json) -> None:
        while self.askers:
            self.askers.popitem()[0].send(messages.encode(Status(status)))

    def describe(self, peers: list[Peer], inquiry: DetailRequest) -> list[Peer]:
        """Gives those from whom an answer is due."""
        self._serial += 1
        for peer in self.peers.values():
            peer.description = None
        if asked := [peer for peer in peers if peer.state is PeerState.WATCHING]:
            self.order(Describe(self._serial, inquiry))
        return asked

    def have_described(self, peers: Sequence[Peer]) -> bool:
        """Return whether each has answered or left. One whose ranks have failed still answers."""
        return all(p.description or p.node.code == 0 or not p.channel.open for p in peers)

    def close(self) -> None:
        self.loop.batches = False
        self.loop.cancel_tasks_of(self)
        for listener in self._invitations:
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
