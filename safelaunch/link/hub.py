"""The leader's end of the link: it accepts the peers, stores what they send, and sends them orders.

The leader is the supervisor that decides for the job, and a peer is any other supervisor. A
connection is "unverified" until it has proved that it holds the job's token (see invitation.py).

link/link.py creates and closes the hub. The hub has no coroutines: the loop calls it as lines
arrive, and the code in run/ and in link/negotiation.py reads its attributes.

A rank's profile is the record of how it spends its time, from which the job's pace is worked out.
An uplink is a peer's connection to the leader.
"""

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
from .invitation import Invitation, nonce, set_socket_options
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

# The longest line that we accept, in bytes, before and after a connection has been verified.
_MAX_UNVERIFIED_LINE = 256
_MAX_PEER_LINE = 8_000_000
# Unverified connections are limited in number, and to a share of our file descriptors.
_MAX_UNVERIFIED = 2048
_UNVERIFIED_SHARE_OF_DESCRIPTORS = 1 / 8
_MANY_PEERS = 100  # With more peers than this, the loop handles its events in batches.
_BEAT_LINE = messages.encode(Beat()).strip()  # Heartbeats are recognised without decoding them.


class PeerState(Enum):
    """How far a peer has got in this attempt."""

    PREPARING = auto()  # It has not sent a snapshot of its ranks yet.
    WATCHING = auto()  # It has sent a snapshot.
    DEGRADED = auto()  # safelaunch's own code has failed there, so it only waits for its ranks.
    ENDED = auto()  # It has ended its ranks, as the leader ordered.


class Peer:
    """What the leader knows about one other supervisor of the job."""

    def __init__(self, channel: Channel, hello: Hello) -> None:
        self.channel = channel
        self.hello = hello
        self.state = PeerState.PREPARING
        self.node = NodeState()  # the state of its ranks, from its latest Snapshot
        self.profiles: tuple[ProfileSummary, ...] = ()
        self.heard_at = channel.loop.now()  # when its latest line arrived, on the loop's clock
        self.description: NodeState | None = None  # its reply to the latest Describe, if any yet

    @property
    def is_done(self) -> bool:
        """Return whether its processes have all exited, or its connection has closed.

        The leader waits for this before it exits, since until then the peer may have more to
        report.
        """
        return self.node.code is not None or not self.channel.open

    @property
    def has_ended(self) -> bool:
        """Return whether it has confirmed the order to end, or its connection has closed.

        The leader waits for this after it has ordered an end, before it restarts the job or exits.
        """
        return self.state is PeerState.ENDED or not self.channel.open

    @property
    def is_degraded(self) -> bool:
        """Return whether safelaunch's own code has failed there.

        Its silence then does not mean that its node is lost, so its ranks only count as unknown.
        """
        return self.state is PeerState.DEGRADED

    def may_reconnect(self, now: float) -> bool:
        """Return whether its connection closed recently, before it had sent an exit code.

        Such a peer may connect again, and its ranks may still succeed. It gets longer if the
        network failed than if the other end closed the connection.
        """
        seconds = timings.NETWORK_RETURNS if self.channel.was_cut else timings.PEER_LOST
        return self.node.code is None and now - self.channel.closed_at < seconds

    def silence(self, now: float) -> float:
        """Return the seconds since its latest line, or infinity if its connection has closed.

        After a short silence the leader treats the peer's ranks as stale, and after a long one it
        gives the peer up as unresponsive.
        """
        return now - self.heard_at if self.channel.open else inf


class Hub:
    """Listens for the job's peers, and holds the latest messages from each."""

    def __init__(self, loop: Loop, job: str, token: str = "", ports: Sequence[int] = ()) -> None:
        """Listen on the first free one of `ports`, or on any port. The default token is random."""
        self.loop = loop
        self.peers: dict[int, Peer] = {}  # by supervisor number
        # The peers on whose node `safelaunch status` is waiting, and whether it has --stacks.
        self.status_requests: dict[Channel, bool] = {}
        self.weight_checks: list[WeightChecks] = []  # from peers; run/leader.py empties the list

        # The state of link/negotiation.py. `offer` and `start` are named as in `Uplink`, so that a
        # leader which starts ranks can take part by the same code as a peer.
        self.full_offer: Offer | None = None  # as rank 0's supervisor sent it, with every address
        self.offer: Offer | None = None  # the addresses that are being tried now
        self.tried: dict[int, Tried] = {}  # the latest result, by supervisor number
        self.start: Start | None = None  # the outcome

        self._claims: dict[str, int] = {}  # the rank that prints each traceback, by its digest
        self._persistent_orders: dict[type, object] = {}  # sent to a peer that connects later
        self._describe_serial = 0  # the number of the latest Describe
        self._unverified: dict[Channel, float] = {}  # when each was accepted, oldest first
        self._invitations: dict[socket.socket, Invitation] = {}  # by listening socket
        hosts = (*network.own_addresses(), "localhost", "::1", os.uname().nodename)
        self.invitation = self.listen_for(
            Invitation(hosts, tuple(ports), token or nonce().decode(), job)
        )

    def listen_for(self, invitation: Invitation) -> Invitation:
        """Accept peers that hold this invitation. Return it with the port that was bound."""
        listener = _listen(invitation.ports)
        self._invitations[listener] = invitation
        listener.setblocking(False)
        self.loop.watch(listener.fileno(), partial(self._accept, listener))
        port = listener.getsockname()[1]
        return invitation._replace(ports=(port,))

    def _accept(self, listener: socket.socket) -> None:
        """Accept a connection, and begin the handshake by sending it a nonce."""
        self._expire_unverified()
        if connection := accept(listener):
            set_socket_options(connection)
            our_nonce = nonce()
            channel = Channel(self.loop, connection, _MAX_UNVERIFIED_LINE)
            channel.on_line = partial(
                self._on_proof, channel, self._invitations[listener], our_nonce
            )
            self._unverified[channel] = self.loop.now()
            channel.send(our_nonce + b"\n")
            self.loop.later(timings.UNAUTHENTICATED_TIMEOUT, self._expire_unverified)

    def _expire_unverified(self) -> None:
        """Close the unverified connections that are too old or too many, oldest first.

        If one of them was a real peer, it connects again.
        """
        limit = min(_MAX_UNVERIFIED, most_descriptors() * _UNVERIFIED_SHARE_OF_DESCRIPTORS)
        for channel, accepted_at in list(self._unverified.items()):
            may_stay = (
                channel.open and self.loop.now() - accepted_at < timings.UNAUTHENTICATED_TIMEOUT
            )
            if may_stay and len(self._unverified) < limit:
                break
            del self._unverified[channel]
            channel.close()
        if self._unverified:
            self.loop.later(timings.UNAUTHENTICATED_TIMEOUT, self._expire_unverified)

    def _on_proof(
        self, channel: Channel, invitation: Invitation, our_nonce: bytes, line: bytes
    ) -> None:
        """Check a connection's first line, its proof of the token, and reply with our own proof."""
        their_nonce, _, proof = line.partition(b" ")
        self._unverified.pop(channel, None)
        if not hmac.compare_digest(proof, invitation.proof("peer", our_nonce, their_nonce)):
            channel.close()
            return
        channel.most = _MAX_PEER_LINE
        channel.on_line = partial(self._on_hello, channel)
        channel.send(invitation.proof("leader", our_nonce, their_nonce) + b"\n")

    def _on_hello(self, channel: Channel, line: bytes) -> None:
        """Register a verified connection as a peer, and send it the orders that still hold."""
        hello = messages.decode(line)
        if not isinstance(hello, Hello):
            channel.close()
            return
        peer = Peer(channel, hello)
        if previous := self.peers.get(hello.supervisor):
            if previous.channel.open and previous.hello.instance != hello.instance:
                channel.close()  # Another process claims a supervisor number that is in use.
                return
            previous.channel.close()
            peer.node = previous.node
        self.peers[hello.supervisor] = peer
        channel.on_line = partial(self._on_message, peer)
        self.loop.batches = len(self.peers) > _MANY_PEERS
        channel.send(b"".join(map(messages.encode, self._persistent_orders.values())))

    def _on_message(self, peer: Peer, line: bytes) -> None:
        """Store or answer one message from a registered peer."""
        peer.heard_at = self.loop.now()
        if line == _BEAT_LINE:
            return
        message = messages.decode(line)
        if isinstance(message, Snapshot):
            self._on_snapshot(peer, message)
        elif isinstance(message, Description) and message.serial == self._describe_serial:
            peer.description = messages.unfold(message.snapshot, peer.heard_at)
        elif isinstance(message, (Offer, Tried)):
            self.send_to_leader(message, peer.hello.supervisor)
        elif isinstance(message, Ended):
            peer.state = PeerState.ENDED
        elif isinstance(message, Degraded):
            peer.state = PeerState.DEGRADED
        elif isinstance(message, Profiles):
            peer.profiles = message.ranks
        elif isinstance(message, WeightChecks):
            self.weight_checks.append(message)
        elif isinstance(message, Claim):
            first_rank = self._claims.setdefault(message.digest, message.rank)
            peer.channel.send(messages.encode(message._replace(rank=first_rank)))
        elif isinstance(message, Ask):
            self.status_requests[peer.channel] = message.with_stacks
            self.loop.hurry()

    def _on_snapshot(self, peer: Peer, snapshot: Snapshot) -> None:
        """Store a peer's state. An exit, failure or stop signal brings the next tick forward."""
        node = messages.unfold(snapshot, peer.heard_at)
        peer.node = node
        if peer.state is PeerState.PREPARING:
            peer.state = PeerState.WATCHING
        if node.code is not None or node.stopping or any(rank.code for rank in node.ranks):
            self.loop.hurry()

    def send_to_leader(self, message: Offer | Tried, supervisor: int = 0) -> None:
        """Store a message of the negotiation, from the supervisor of that number.

        A leader that starts ranks takes part in the negotiation as supervisor 0, and calls this
        where a peer calls `Uplink.send_to_leader`.
        """
        if isinstance(message, Offer):
            self.full_offer = message
        else:
            self.tried[supervisor] = message
        self.loop.wake()  # The negotiator's task must check its condition again.

    def broadcast(self, message: object) -> None:
        """Send a message to every peer.

        A persistent message is also kept for peers that connect later, and is not sent again if it
        equals the previous one of its kind.
        """
        if isinstance(message, messages.PERSISTENT):
            if self._persistent_orders.get(type(message)) == message:
                return
            self._persistent_orders[type(message)] = message
        line = messages.encode(message)
        for peer in self.peers.values():
            peer.channel.send(line)

    def answer_status_requests(self, status: Json) -> None:
        """Send the job's status to each peer that has asked for it.

        A peer asks when `safelaunch status` is run on its node, since only the leader sees all
        ranks.
        """
        while self.status_requests:
            channel, _ = self.status_requests.popitem()
            channel.send(messages.encode(Status(status)))

    def request_descriptions(self, peers: list[Peer], inquiry: DetailRequest) -> list[Peer]:
        """Ask the peers for details of their ranks. Return those of `peers` that should reply.

        The details, such as stacks, are for a report or for `safelaunch status`. Each reply arrives
        later in `Peer.description`.
        """
        self._describe_serial += 1
        for peer in self.peers.values():
            peer.description = None
        expected = [peer for peer in peers if peer.state is PeerState.WATCHING]
        if expected:
            self.broadcast(Describe(self._describe_serial, inquiry))
        return expected

    def have_described(self, peers: Sequence[Peer]) -> bool:
        """Return whether each of these peers has replied, has succeeded or has disconnected.

        A peer whose ranks have failed still replies, so it is waited for.
        """
        return all(
            peer.description or peer.node.code == 0 or not peer.channel.open for peer in peers
        )

    def close(self) -> None:
        """Cancel the negotiator's task, stop listening, and close every connection."""
        self.loop.batches = False
        self.loop.cancel_tasks_of(self)
        for listener in self._invitations:
            self.loop.forget(listener.fileno())
            listener.close()
        for channel in (*self._unverified, *(peer.channel for peer in self.peers.values())):
            # Closing with unread bytes resets the connection, which could lose our last order.
            channel.drain()
            channel.close()


def _listen(ports: Sequence[int]) -> socket.socket:
    """Listen on the first of these ports that is free, or else on any port."""
    for port in ports:
        with suppress(OSError):
            return network.listen(port)
    return network.listen()
