"""What supervisors tell each other: a line of JSON each."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from ..base import wire
from ..model.evidence import Condition, Launch, Rank, Record
from ..run.group import State

# To the leader.


class Hello(NamedTuple):
    copy: int
    copies: int
    instance: str
    launch: Launch


class Offer(NamedTuple):
    """From the supervisor of rank 0, and then to all: where its beacon may be reached."""

    hosts: tuple[str, ...]
    port: int
    nonce: str


class Tried(NamedTuple):
    hosts: tuple[str, ...]
    reached: tuple[str, ...]  # for each, the address that answered
    host: str
    gave_up: bool = False


class Row(NamedTuple):
    number: int
    pid: int
    condition: int  # a place among the snapshot's parts, as is the record
    record: int
    progressed: float
    active: float
    left_at: float


class Snapshot(NamedTuple):
    now: float
    host: str
    parts: tuple[str, ...]  # as text, so that the leader reads what many nodes say only once
    rows: tuple[Row, ...]
    state: State  # with its ranks folded into the two above
    answers: int = 0  # the serial of a Describe


class Beat(NamedTuple):
    pass


class Ended(NamedTuple):
    """Our ranks are gone, as ordered."""


class Ask(NamedTuple):
    """For `safelaunch status` on a node that does not lead."""


# From the leader.


class Start(NamedTuple):
    run_id: str
    host: str = ""  # empty: not agreed, so each takes the one that all can work out alike
    port: int = 0
    ip: str = ""  # at which other nodes reached it


class Watch(NamedTuple):
    deep: bool = False
    hurry: bool = False
    bound: bool = False


class Signal(NamedTuple):
    number: int
    only_the_leader_got_it: bool = False


class Describe(NamedTuple):
    serial: int
    culprits: tuple[int, ...] = ()
    ending: bool = False


class Status(NamedTuple):
    reply: dict[str, Any]


class End(NamedTuple):
    code: int
    patience: float
    again: bool = False


# Either way.


class StandOff(NamedTuple):
    """safelaunch's own code has failed there: it now only waits."""


_KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        Hello,
        Offer,
        Tried,
        Snapshot,
        Beat,
        Ended,
        Ask,
        Start,
        Watch,
        Signal,
        Describe,
        Status,
        End,
        StandOff,
    )
}


def encode(message: object) -> bytes:
    return wire.encode([type(message).__name__, message])


def decode(line: bytes) -> Any:
    found = wire.parse(line)
    if (
        type(found) is not list
        or len(found) != 2
        or type(found[0]) is not str
        or found[0] not in _KINDS
    ):
        raise wire.Malformed("no message of ours")
    return wire.decode(_KINDS[found[0]], found[1])


def fold(state: State, host: str, answers: int) -> Snapshot:
    places: dict[object, int] = {}

    def place(part: object) -> int:
        return places.setdefault(part, len(places))

    rows = tuple(
        Row(r.number, r.pid, place(r.condition), place(r.record), r.progressed, r.active, r.left_at)
        for r in state.ranks
    )
    parts = tuple(wire.encode(part).decode() for part in places)
    return Snapshot(0, host, parts, rows, state._replace(ranks=()), answers)


def unfold(snapshot: Snapshot, now: float) -> State:
    """Times move to our clock by their age alone, so the nodes' clocks need not agree."""
    shift, parts = now - snapshot.now, dict(enumerate(snapshot.parts))
    ranks = (
        Rank(
            row.number,
            _condition(parts.get(row.condition, "")),
            snapshot.host,
            row.pid,
            row.progressed + shift,
            row.active + shift,
            row.left_at + shift,
            _record(parts.get(row.record, "")),
        )
        for row in snapshot.rows
    )
    return snapshot.state._replace(ranks=tuple(ranks))


@functools.lru_cache(maxsize=256)
def _condition(text: str) -> Condition:
    return wire.decode(Condition, wire.parse(text))


@functools.lru_cache(maxsize=256)
def _record(text: str) -> Record | None:
    value = wire.parse(text)
    return None if value is None else wire.decode(Record, value)
