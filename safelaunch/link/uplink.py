"""A peer's end of the link: it connects to the leader, and again whenever the connection drops.

The leader is the supervisor that decides for the job, and a peer is any other supervisor.
link/link.py creates and closes the uplink. The uplink only stores most of the leader's messages;
run/supervisor.py, negotiation.py and node_layout.py read them from its attributes and act on them.
"""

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
from .invitation import NONCE_LENGTH, PROOF_LENGTH, Invitation, nonce, set_socket_options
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

InvitationFinder = Callable[[], Sequence[Invitation]]  # It is called in a thread, so it may block.
OnSignal = Callable[[int, bool, bool], object]  # It takes the fields of a `Signal`, in order.
_MAX_LINE_BYTES = 32_000_000  # enough for the status of a whole job
_BACKOFF_FACTOR = 1.3  # The pause grows by this after each failure to connect.


class Uplink:
    """Keeps a connection to the leader, sends our messages, and holds the leader's latest."""

    def __init__(
        self, loop: Loop, hello: Hello, find_invitations: InvitationFinder, on_signal: OnSignal
    ) -> None:
        self.loop = loop
        self.state = LinkState.DIALLING
        self.fallback_invitations: list[Invitation] = []  # tried after any that are found

        # The leader's latest message of each kind. None means that none has come.
        self.offer: Offer | None = None
        self.start: Start | None = None
        self.layout: Layout | None = None
        self.watch = Watch()
        self.describe_request: Describe | None = None  # The supervisor clears this as it replies.
        self.end: End | None = None
        self.claims: dict[str, int] = {}  # the rank that prints each traceback, by its digest
        self._status: Status | None = None

        self._find_invitations = find_invitations
        self._on_signal = on_signal
        self._has_asked_for_status = False
        self._host = hello.host
        self._channel: Channel | None = None
        self._persistent: dict[type, object] = {Hello: hello}  # sent again on each new connection
        self._last_snapshot: Snapshot | None = None  # as last sent on this connection
        loop.start(self._keep_linked(), owner=self)

    @property
    def is_linked(self) -> bool:
        return bool(self._channel and self._channel.open)

    async def _keep_linked(self) -> None:
        """Connect, wait for the connection to drop, and connect again.

        This is a task of its own, which the uplink owns: `leave` and `close` cancel it. It does not
        reconnect once the leader has sent `End` or `Degraded`.
        """
        pause = timings.POLL_INTERVAL
        while self.state in (LinkState.DIALLING, LinkState.DROPPED):
            connection = await self.loop.in_thread(self._connect)
            if not connection:
                await self.loop.sleep(pause)
                pause = min(pause * _BACKOFF_FACTOR, timings.LONGEST_REDIAL)
                continue
            self._channel = Channel(self.loop, connection, _MAX_LINE_BYTES)
            self._channel.on_line = self._on_message
            self._channel.send(b"".join(map(messages.encode, self._persistent.values())))
            self.state = LinkState.LINKED
            self._last_snapshot = None
            self._has_asked_for_status = False
            self.loop.hurry()
            await self.loop.wait_for(lambda: not self.is_linked)
            if self.state is LinkState.LINKED:
                self.state = LinkState.DROPPED
                pause = timings.POLL_INTERVAL
                # A leader that has just rejected us would do so again, so do not retry at once.
                await self.loop.sleep(timings.TICK)

    def _connect(self) -> socket.socket | None:
        """Try every address of every invitation, until a handshake succeeds. This blocks."""
        for invitation in (*self._find_invitations(), *self.fallback_invitations):
            for host, port in product(invitation.hosts, invitation.ports):
                if connection := connect_to_leader(invitation, host, port):
                    return connection
        return None

    def _on_message(self, line: bytes) -> None:
        """Store one message from the leader, and bring the supervisor's next tick forward."""
        message = messages.decode(line)
        if isinstance(message, Offer):
            self.offer = message
        elif isinstance(message, Start):
            self.start = message
        elif isinstance(message, Layout):
            self.layout = message
        elif isinstance(message, Watch):
            self.watch = message
        elif isinstance(message, Describe):
            self.describe_request = message
        elif isinstance(message, Status):
            self._status = message
        elif isinstance(message, Claim):
            self.claims[message.digest] = message.rank
        elif isinstance(message, Signal):
            self._on_signal(message.number, message.only_the_leader_got_it, message.waits_for_saves)
        elif isinstance(message, Degraded):
            self.state = LinkState.LEADER_DEGRADED
        elif isinstance(message, End) and self.state is LinkState.LINKED:
            self.state = LinkState.TOLD_TO_END
            self.end = message
        self.loop.hurry()

    def send_to_leader(self, message: object) -> None:
        """Send a message, without blocking. With no connection, only a persistent one is kept."""
        if isinstance(message, messages.PERSISTENT):
            self._persistent[type(message)] = message
        if self._channel:
            self._channel.send(messages.encode(message))

    def send_description(self, serial: int, state: NodeState) -> None:
        """Reply to the leader's `Describe` of that serial number.

        `state` has the details that routine samples omit, such as stacks, which the leader needs
        for a report or for `safelaunch status`.
        """
        snapshot = messages.fold(state, self._host)._replace(now=self.loop.now())
        self.send_to_leader(Description(serial, snapshot))

    def send_state(self, state: NodeState) -> None:
        """Send the state of our ranks, or only a heartbeat if it has not changed.

        The leader judges the job from these states, and takes a long silence for a lost node.
        """
        snapshot = messages.fold(state, self._host)
        has_changed = snapshot != self._last_snapshot
        self._last_snapshot = snapshot
        self.send_to_leader(snapshot._replace(now=self.loop.now()) if has_changed else Beat())

    def poll_for_status(self, with_stacks: bool) -> Json | None:
        """Return the job's status if the leader has sent it. If not, ask once and return None.

        This serves a `safelaunch status` that was run on this node, since only the leader sees all
        ranks. Call it repeatedly until the reply has come.
        """
        if status := self._status:
            self._status = None
            self._has_asked_for_status = False
            return status.reply
        if not self._has_asked_for_status:
            self._has_asked_for_status = True
            self.send_to_leader(Ask(with_stacks))
        return None

    async def confirm_end(self, grace: float) -> None:
        """Tell the leader that our ranks have ended, and wait for it to close the connection.

        Our exit may make the launcher kill the leader, so we stay until it has written its report.
        """
        self.send_to_leader(Ended())
        seconds = grace + timings.LEADER_REPORTS
        if self.end and self.end.again:
            # Before a restart, the leader may be waiting for another node's killed ranks to exit.
            seconds += timings.MEMORY_IS_RELEASED
        await self.loop.wait_for(lambda: not self.is_linked, seconds)

    async def leave(self, gives_up: Callback) -> None:
        """Wait until the leader has read all that we have sent, and stop reconnecting.

        The first wait is for the leader's host to acknowledge the data. It outlasts a network
        failure, since the link may come back, unless `gives_up` returns true. The second is for
        the leader to read to the end and close the connection.
        """

        def is_delivered_or_hopeless() -> object:
            channel = self._channel
            is_pending = channel and (channel.open or channel.was_cut) and not channel.has_delivered
            return not is_pending or gives_up()

        await self.loop.poll(is_delivered_or_hopeless, timings.NETWORK_RETURNS)
        self.loop.cancel_tasks_of(self)
        if channel := self._channel:
            with suppress(OSError):
                channel.socket.shutdown(socket.SHUT_WR)
                await self.loop.wait_for(lambda: not channel.open, timings.LEADER_READS)

    def close(self) -> None:
        """Stop reconnecting, and close the connection at once."""
        self.loop.cancel_tasks_of(self)
        if self._channel:
            self._channel.close()


def connect_to_leader(invitation: Invitation, host: str, port: int) -> socket.socket | None:
    """Connect to a leader and do the handshake, in which each side proves that it has the token.

    Return None if nothing answers there, or if it is not this job's leader. This blocks.
    """
    try:
        connection = network.connect(host, port)
    except (OSError, OverflowError):
        return None
    with suppress(OSError):
        connection.settimeout(timings.HANDSHAKE)
        their_nonce = _receive_line(connection, NONCE_LENGTH)
        our_nonce = nonce()
        our_proof = invitation.proof("peer", their_nonce, our_nonce)
        connection.sendall(our_nonce + b" " + our_proof + b"\n")
        their_proof = _receive_line(connection, PROOF_LENGTH)
        if hmac.compare_digest(their_proof, invitation.proof("leader", their_nonce, our_nonce)):
            set_socket_options(connection)
            return connection
    connection.close()
    return None


def _receive_line(connection: socket.socket, length: int) -> bytes:
    """Read a line of a known length and its newline, but nothing that follows them."""
    return connection.recv(length + 1, socket.MSG_WAITALL).rstrip(b"\n")
