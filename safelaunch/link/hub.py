"""The leader's end of the link."""

from __future__ import annotations

import hmac
import os
import socket
from collections.abc import Sequence
from typing import Any

from ..base import wire
from ..base.loop import Channel, Loop
from ..model.evidence import GONE, LOST, UNKNOWN, Condition, Rank
from ..rendezvous import network
from ..run.group import State
from . import messages
from .invitation import Invitation, nonce, tune
from .messages import Ask, Ended, Hello, Snapshot, StandOff

_STRANGERS_MAY_SEND, _MEMBERS_MAY_SEND = 256, 8_000_000  # bytes in a line
_STRANGERS_MAY_STAY, _MOST_STRANGERS = 10, 2048
_STALE_AFTER, _LOST_AFTER = 2.5, 6  # seconds of silence
_BEAT = messages.encode(messages.Beat()).strip()


class Member:
    def __init__(self, channel: Channel | None) -> None:
        self.channel = channel  # None: the leader itself
        self.said: dict[type, Any] = {}  # the latest of each kind
        self.state = State()
        self.heard_at = 0.0

    @property
    def is_linked(self) -> bool:
        return bool(self.channel and self.channel.open)

    @property
    def is_done(self) -> bool:
        return self.state.code is not None or not self.is_linked

    @property
    def has_ended(self) -> bool:
        return Ended in self.said or not self.is_linked

    def is_silent(self, now: float) -> bool:
        return not self.is_linked or now - self.heard_at >= _LOST_AFTER

    def ranks(self, now: float) -> Sequence[Rank]:
        silence, ranks = now - self.heard_at, self.state.ranks
        if self.state.code is not None or (self.is_linked and silence < _STALE_AFTER):
            return ranks
        if not self.is_silent(now):
            return [rank._replace(condition=rank.condition._replace(fresh=False)) for rank in ranks]
        unheard = Condition(UNKNOWN if StandOff in self.said else LOST, fresh=False)
        return [r if r.state == GONE else Rank(r.number, unheard, r.host, r.pid) for r in ranks]


class Hub:
    def __init__(self, loop: Loop, job: str, token: str = "", ports: Sequence[int] = ()) -> None:
        self.loop = loop
        self.members: dict[int, Member] = {}
        self.own = Member(None)
        self.orders: dict[type, Any] = {}  # standing: a member that links later gets them too
        self.news = False
        self.askers: list[Member] = []
        self._strangers: dict[Channel, float] = {}
        self._listener = _listen(ports)
        self._listener.setblocking(False)
        hosts = (*network.own_addresses(), "localhost", "::1", os.uname().nodename)
        port = self._listener.getsockname()[1]
        self.invitation = Invitation(hosts, (port,), token or nonce().decode(), job)
        loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for channel, since in list(self._strangers.items()):  # oldest first
            crowded = len(self._strangers) >= _MOST_STRANGERS
            if channel.open and not crowded and self.loop.now() - since < _STRANGERS_MAY_STAY:
                break
            self._turn_away(channel)
        try:
            line = self._listener.accept()[0]
            tune(line)
        except OSError:  # out of descriptors, perhaps
            for channel in list(self._strangers)[:1]:
                self._turn_away(channel)
            return
        challenge, channel = nonce(), Channel(self.loop, line, bool, _STRANGERS_MAY_SEND)
        channel.on_line = lambda text: self._challenge(channel, challenge, text)
        self._strangers[channel] = self.loop.now()
        channel.send(challenge + b"\n")

    def _turn_away(self, channel: Channel) -> None:
        self._strangers.pop(channel, None)
        channel.close()

    def _challenge(self, channel: Channel, ours: bytes, text: bytes) -> None:
        theirs, _, proof = text.partition(b" ")
        if not hmac.compare_digest(proof, self.invitation.proof("member", ours, theirs)):
            return self._turn_away(channel)
        self._strangers.pop(channel, None)
        member = Member(channel)
        channel.most, channel.on_line = _MEMBERS_MAY_SEND, lambda text: self._hear(member, text)
        channel.send(self.invitation.proof("leader", ours, theirs) + b"\n")

    def _hear(self, member: Member, line: bytes) -> None:
        assert member.channel
        member.heard_at = self.loop.now()
        if line == _BEAT:
            return
        try:
            message = messages.decode(line)
            if isinstance(message, Snapshot):
                member.state = state = messages.unfold(message, member.heard_at)
                over = state.code is not None or any(rank.condition.code for rank in state.ranks)
                self.news |= over or bool(state.stopping)
                message = message._replace(parts=(), rows=())
        except wire.Malformed:
            return member.channel.close()
        member.said[type(message)] = message
        if isinstance(message, Hello):
            self._admit(member, message)
        elif isinstance(message, Ask):
            self.askers.append(member)
            self.news = True

    def _admit(self, member: Member, hello: Hello) -> None:
        assert member.channel
        if (old := self.members.get(hello.copy)) and old.channel and old is not member:
            if old.is_linked and old.said[Hello].instance != hello.instance:
                return member.channel.close()
            old.channel.close()
            member.state = old.state
        self.members[hello.copy] = member
        member.channel.send(b"".join(map(messages.encode, self.orders.values())))

    def say(self, message: object) -> None:
        self.own.said[type(message)] = message

    def order(self, message: object, standing: bool = True) -> None:
        if standing and self.orders.get(type(message)) == message:
            return
        if standing:
            self.orders[type(message)] = message
        line = messages.encode(message)
        for member in self.members.values():
            if member.channel:
                member.channel.send(line)

    def close(self) -> None:
        self.loop.forget(self._listener.fileno())
        self._listener.close()
        for channel in (*self._strangers, *(member.channel for member in self.members.values())):
            if channel:
                channel.drain()  # unread bytes would reset the line, and our last order with it
                channel.close()


def _listen(ports: Sequence[int]) -> socket.socket:
    for port in ports:
        try:
            return network.listen(port)
        except OSError:
            continue
    return network.listen()
