"""What supervisors tell each other: a line of JSON each."""

from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple, Optional

from ..base import wire
from ..base.types import Json
from ..base.wire import Malformed
from ..model import (
    Condition,
    DetailRequest,
    Launch,
    NodeState,
    ProfileSummary,
    Rank,
    Record,
    WeightChecks,
)

# To the leader.


class Hello(NamedTuple):
    supervisor: int
    supervisors: int
    instance: str
    launch: Launch
    host: str = ""
    slurm_name: str = ""  # of that host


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
    # The rest are as in model.Rank.
    last_alive_at: float
    last_working_at: float
    last_progress_at: float
    last_collective_at: float
    left_at: float
    step: Optional[int]
    steps_per_second: float


class Snapshot(NamedTuple):
    now: float
    host: str
    parts: tuple[str, ...]  # as text, so that the leader reads what many nodes say only once
    rows: tuple[Row, ...]
    state: NodeState  # with its ranks folded into the two above


class Description(NamedTuple):
    """The answer to a Describe. It is for one report, and does not replace the last Snapshot."""

    serial: int
    snapshot: Snapshot


class Profiles(NamedTuple):
    """This comes once a minute, with each description, and when the job ends."""

    ranks: tuple[ProfileSummary, ...]


class Beat(NamedTuple):
    pass


class Ended(NamedTuple):
    """Our ranks are gone, as ordered."""


class Ask(NamedTuple):
    """For `safelaunch status` on a node that does not lead."""

    with_stacks: bool = False


# From the leader.


class Start(NamedTuple):
    run_id: str
    host: str = ""  # empty: not agreed, so each takes the one that all can work out alike
    port: int = 0
    ip: str = ""  # at which other nodes reached it


class Layout(NamedTuple):
    nodes: tuple[int, ...]  # as `census.placed` takes them


class Watch(NamedTuple):
    is_one_job: bool = False


class Signal(NamedTuple):
    number: int
    only_the_leader_got_it: bool = False
    waits_for_saves: bool = False


class Describe(NamedTuple):
    serial: int
    inquiry: DetailRequest = DetailRequest()


class Status(NamedTuple):
    reply: Json


class End(NamedTuple):
    code: int
    patience: float
    again: bool = False
    headline: str = ""


class Claim(NamedTuple):
    """A rank would print this traceback. The leader answers with the rank that was first."""

    digest: str
    rank: int


class Degraded(NamedTuple):
    """This goes either way. safelaunch's own code has failed at the sender, which only waits."""


# These hold until another of their kind comes, so they are said again over a new connection.
STANDING = (Hello, Offer, Tried, Snapshot, Ended, Start, Layout, Watch, End, Degraded)
_PASSING = (Description, Profiles, WeightChecks, Beat, Ask, Signal, Describe, Status, Claim)
KINDS: Json = {kind.__name__: kind for kind in STANDING + _PASSING}


def encode(message: object) -> bytes:
    return wire.encode([type(message).__name__, message])


def decode(line: bytes) -> Any:
    name, fields = wire.decode(tuple[str, list[Any]], wire.parse(line))
    if name not in KINDS:
        raise Malformed("no message of ours")
    return wire.decode(KINDS[name], fields)


def fold(state: NodeState, host: str) -> Snapshot:
    places: dict[object, int] = {}

    def place(part: object) -> int:
        return places.setdefault(part, len(places))

    def row(rank: Rank) -> Row:
        return Row(
            number=rank.number,
            pid=rank.pid,
            condition=place(rank.condition),
            record=place(rank.record),
            last_alive_at=rank.last_alive_at,
            last_working_at=rank.last_working_at,
            last_progress_at=rank.last_progress_at,
            last_collective_at=rank.last_collective_at,
            left_at=rank.left_at,
            step=rank.step,
            steps_per_second=rank.steps_per_second,
        )

    rows = tuple(map(row, state.ranks))
    parts = tuple(wire.encode(part).decode() for part in places)
    return Snapshot(0, host, parts, rows, state._replace(ranks=()))


def unfold(snapshot: Snapshot, now: float) -> NodeState:
    """Times move to our clock by their age alone, so the nodes' clocks need not agree."""
    shift = now - snapshot.now
    parts = defaultdict(str, enumerate(snapshot.parts))

    def rank(row: Row) -> Rank:
        return Rank(
            number=row.number,
            condition=_part(Condition, parts[row.condition]),
            host=snapshot.host,
            pid=row.pid,
            record=_part(Record, parts[row.record]),
            last_alive_at=row.last_alive_at + shift,
            last_working_at=row.last_working_at + shift,
            last_progress_at=row.last_progress_at + shift,
            last_collective_at=row.last_collective_at + shift,
            left_at=row.left_at + shift,
            step=row.step,
            steps_per_second=row.steps_per_second,
        )

    return snapshot.state._replace(ranks=tuple(map(rank, snapshot.rows)))


@lru_cache(maxsize=512)
def _part(kind: type, text: str) -> Any:
    return wire.decode(kind, wire.parse(text))
