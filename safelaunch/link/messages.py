"""The messages that a job's supervisors send each other, and how they are encoded.

The leader is the supervisor that decides for the job, and a peer is any other. hub.py and uplink.py
send and receive these. Each message is one line of JSON: the name of its class, and its fields.

A rank's profile is the record of how it spends its time, from which the job's pace is worked out.
"""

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

# From a peer to the leader.


class Hello(NamedTuple):
    """A peer's first message on each connection, which says who it is."""

    supervisor: int  # its number within the job
    supervisors: int  # how many it believes the job to have
    instance: str  # random, to tell a reconnection from another process with the same number
    launch: Launch
    host: str = ""
    slurm_name: str = ""  # Slurm's name for that host; empty outside Slurm


class Offer(NamedTuple):
    """The addresses at which rank 0's node may be reached, for every supervisor to try.

    Rank 0's supervisor sends this to the leader, which passes it on to all.
    """

    hosts: tuple[str, ...]  # the preferred one first
    port: int  # Rank 0's supervisor listens here until the negotiation is over.
    nonce: str  # It answers each connection with this, so that no other program is taken for it.


class Tried(NamedTuple):
    """What one supervisor found when it tried the addresses of an `Offer`."""

    hosts: tuple[str, ...]  # as in that offer
    reached: tuple[str, ...]  # for each of them, the IP address that answered, or "" if none did
    host: str  # the sender's own
    gave_up: bool = False  # The sender has stopped negotiating, with no address agreed.


class Row(NamedTuple):
    """One rank within a `Snapshot`."""

    number: int
    pid: int
    condition: int  # an index into the snapshot's `parts`
    record: int  # likewise
    # The rest are as in model.Rank. The times are on the sender's clock.
    last_alive_at: float
    last_working_at: float
    last_progress_at: float
    last_collective_at: float
    left_at: float
    step: Optional[int]
    steps_per_second: float


class Snapshot(NamedTuple):
    """A peer's `NodeState`, as `fold` packs it for sending."""

    now: float  # the sender's clock when it sent this
    host: str
    # Each distinct `Condition` and `Record` of the ranks. They are kept as JSON text, so that the
    # leader decodes only once what many nodes have in common.
    parts: tuple[str, ...]
    rows: tuple[Row, ...]
    state: NodeState  # without its ranks, which are in `parts` and `rows`


class Description(NamedTuple):
    """The reply to a `Describe`. It is for one report, and does not replace the last `Snapshot`."""

    serial: int  # that of the request
    snapshot: Snapshot


class Profiles(NamedTuple):
    """Where a peer's ranks spend their time.

    It is sent once a minute, with each `Description`, and when the job ends.
    """

    ranks: tuple[ProfileSummary, ...]


class Beat(NamedTuple):
    """A heartbeat, which a peer sends in place of a `Snapshot` that has not changed."""


class Ended(NamedTuple):
    """The reply to an `End`: the sender has ended its ranks."""


class Ask(NamedTuple):
    """A request for a `Status`, because `safelaunch status` is running on the sender's node."""

    with_stacks: bool = False


# From the leader to its peers.


class Start(NamedTuple):
    """The outcome of the negotiation: the run's id, and where the ranks are to meet."""

    run_id: str
    host: str = ""  # If empty, none was agreed, and each uses `endpoints.without_negotiation`.
    port: int = 0
    ip: str = ""  # the address at which other nodes reached that host; empty if only by loopback


class Layout(NamedTuple):
    """Which node each supervisor is on, as node_layout.py has found."""

    nodes: tuple[int, ...]  # by supervisor number; -1 for one that has not connected


class Watch(NamedTuple):
    """Whether the leader has found that the supervisors' ranks form one job.

    Until they do, they may be independent runs, and each supervisor decides for its own ranks.
    """

    is_one_job: bool = False


class Signal(NamedTuple):
    """An order to pass a signal on to the ranks."""

    number: int
    only_the_leader_got_it: bool = False  # So the peer need not wait for it to come directly too.
    waits_for_saves: bool = False  # It is for the time limit, and must not cut a checkpoint short.


class Describe(NamedTuple):
    """A request for a `Description`: the ranks' stacks, and the details named in `inquiry`."""

    serial: int  # The reply repeats this, so that a late reply to an older request is ignored.
    inquiry: DetailRequest = DetailRequest()


class Status(NamedTuple):
    """The reply to an `Ask`, for the peer to hand to `safelaunch status`."""

    reply: Json


class End(NamedTuple):
    """An order to end the ranks."""

    code: int  # the job's exit code
    kill_delay: float  # seconds from SIGTERM to SIGKILL; 0 means SIGKILL at once
    again: bool = False  # A restart follows.
    headline: str = ""  # a summary of the verdict, for the peer to print


# In either direction.


class Claim(NamedTuple):
    """A peer's request that one of its ranks may print a traceback, and the leader's reply.

    In the reply, `rank` is the first rank that asked to print the same text.
    """

    digest: str  # of the traceback's text
    rank: int


class Degraded(NamedTuple):
    """safelaunch's own code has failed at the sender, which now only waits for its ranks."""


# A persistent message holds until the next of its kind, so it is sent again on a new connection.
PERSISTENT = (Hello, Offer, Tried, Snapshot, Ended, Start, Layout, Watch, End, Degraded)
_SENT_ONCE = (Description, Profiles, WeightChecks, Beat, Ask, Signal, Describe, Status, Claim)
KINDS: Json = {kind.__name__: kind for kind in PERSISTENT + _SENT_ONCE}


def encode(message: object) -> bytes:
    """Return the message as one line of JSON."""
    return wire.encode([type(message).__name__, message])


def decode(line: bytes) -> Any:
    """Return the message in a line of JSON. Raise `Malformed` if it is not a valid one."""
    name, fields = wire.decode(tuple[str, list[Any]], wire.parse(line))
    if name not in KINDS:
        raise Malformed("unknown kind of message")
    return wire.decode(KINDS[name], fields)


def fold(state: NodeState, host: str) -> Snapshot:
    """Pack a state into a snapshot, which holds each distinct condition and record only once.

    The snapshot's `now` is 0, so that it can be compared with the previous one. The sender sets it.
    """
    indexes: dict[object, int] = {}

    def index_of(part: object) -> int:
        return indexes.setdefault(part, len(indexes))

    def to_row(rank: Rank) -> Row:
        return Row(
            number=rank.number,
            pid=rank.pid,
            condition=index_of(rank.condition),
            record=index_of(rank.record),
            last_alive_at=rank.last_alive_at,
            last_working_at=rank.last_working_at,
            last_progress_at=rank.last_progress_at,
            last_collective_at=rank.last_collective_at,
            left_at=rank.left_at,
            step=rank.step,
            steps_per_second=rank.steps_per_second,
        )

    rows = tuple(map(to_row, state.ranks))
    parts = tuple(wire.encode(part).decode() for part in indexes)
    return Snapshot(now=0, host=host, parts=parts, rows=rows, state=state._replace(ranks=()))


def unfold(snapshot: Snapshot, now: float) -> NodeState:
    """Unpack a snapshot that has arrived at the time `now`.

    Each time in it is moved to our clock by its age alone, so the nodes' clocks need not agree.
    """
    shift = now - snapshot.now
    # An index that is out of range gives "", which raises `Malformed` like any other bad message.
    parts = defaultdict(str, enumerate(snapshot.parts))

    def to_rank(row: Row) -> Rank:
        return Rank(
            number=row.number,
            condition=_decode_part(Condition, parts[row.condition]),
            host=snapshot.host,
            pid=row.pid,
            record=_decode_part(Record, parts[row.record]),
            last_alive_at=row.last_alive_at + shift,
            last_working_at=row.last_working_at + shift,
            last_progress_at=row.last_progress_at + shift,
            last_collective_at=row.last_collective_at + shift,
            left_at=row.left_at + shift,
            step=row.step,
            steps_per_second=row.steps_per_second,
        )

    return snapshot.state._replace(ranks=tuple(map(to_rank, snapshot.rows)))


@lru_cache(maxsize=512)
def _decode_part(kind: type, text: str) -> Any:
    """Decode one of a snapshot's parts. This is cached, because many nodes send the same text."""
    return wire.decode(kind, wire.parse(text))
