"""When a job that stands still is ended.

safelaunch ends a job within seconds when its ranks wait in a call that can never finish. It ends
any other stall once the job has shown no sign of life for --stall-timeout: 30 minutes, or the
longest group timeout of the job if that is longer.

A call can never finish if torch's own records show one of three contradictions. That list does not
grow: a false ending is mended by narrowing it. `life.py` says what a sign of life is.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from ..base import timings
from ..model.calls import Call, Group, Record

_TORCHS_TIMEOUTS = {"nccl": 600.0, "gloo": 1800.0}  # where the script gives none
_TAKE_LISTS = ("all_gather", "reduce_scatter")  # whose tensors may differ in size between ranks


class EndReason(Enum):
    CLASH = auto()  # Members of a group have issued different calls under one sequence number.
    DEPARTURE = auto()  # A call needs a member that has exited, or has left the group.
    RENDEZVOUS = auto()  # The ranks that we launched cannot fill it, or disagree on it.
    STALL_TIMEOUT = auto()
    PROGRESS_TIMEOUT = auto()
    STEP_TIMEOUT = auto()


CONTRADICTIONS = (EndReason.CLASH, EndReason.DEPARTURE, EndReason.RENDEZVOUS)


class Limits(NamedTuple):
    stall: float | None = None  # None is `auto`.
    progress: float = inf
    step: float = inf


class Rendezvous(NamedTuple):
    """A rank's call of init_process_group."""

    number: int  # that it claims
    world: int
    meeting: object  # It is equal for ranks that meet at the same place.
    is_ours: bool = True  # We chose that place, so nobody outside the job can be on the way there.
    is_done: bool = True
    checks_calls: bool = False  # TORCH_DISTRIBUTED_DEBUG=DETAIL adds a group that all must join.
    backend: str = "gloo"
    timeout: float = 0  # if the script gave one


class JudgedRank(NamedTuple):
    """Times are those of the job's clock. inf stands for a time that keeps up with it."""

    number: int
    last_alive_at: float = inf  # when it last showed a sign of life
    waits_since: float = inf  # for its peers
    last_collective_at: float | None = (
        None  # when it last finished a collective, if it is in a group
    )
    polls: bool = False  # It waits by asking again and again, and so may give up.
    is_gone: bool = False
    has_left: bool = False  # its group
    rendezvous: Rendezvous | None = None
    record: Record = Record()

    @property
    def waits(self) -> bool:
        return self.waits_since != inf


class Job(NamedTuple):
    now: float
    ranks: tuple[JudgedRank, ...]  # those that we hear from
    launched: int = 0  # how many ranks there are; 0 if the script starts its own
    is_whole: bool = True  # We hear from all of them.
    has_other_life: bool = False  # in processes that are below no rank, or that we cannot see
    is_held: bool = False  # A person has suspended it or has it at a prompt, or no rank is left.
    has_driver: bool = False  # A process above the ranks may yet replace them.
    lag: float = 0  # In so many seconds before `now`, some rank may have gone on unseen.

    @property
    def live(self) -> list[JudgedRank]:
        return [rank for rank in self.ranks if not rank.is_gone]


class Rule:
    """The clocks, in seconds. Evidence can only reset one, and nothing shortens a limit."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.quiet = 0.0  # since the last sign of life
        self.waited = 0.0  # of the rank that has waited longest for its peers
        self.since_collective = 0.0  # since any rank finished a collective
        self._now = self._last_alive_at = self._held_at = -inf
        self._longest_timeout = 0.0

    @property
    def stall_limit(self) -> float:
        if self.limits.stall is not None:
            return self.limits.stall
        # torch's timeout is to come first, since the script may catch its error and go on.
        return max(timings.USUAL_STALL, self._longest_timeout + timings.TORCH_RAISES)

    def consider(self, job: Job) -> EndReason | None:
        self._read_the_clocks(job)
        # A limit has run out only if that was so when the oldest of the evidence was taken.
        quiet = self.quiet - job.lag
        if quiet >= timings.STILL_FOR_CONTRADICTION and (found := contradiction(job)):
            return found
        if quiet >= self.stall_limit and not _may_be_napping(job):
            return EndReason.STALL_TIMEOUT
        if self.waited - job.lag >= self.limits.progress:
            return EndReason.PROGRESS_TIMEOUT
        if self.since_collective - job.lag >= self.limits.step:
            return EndReason.STEP_TIMEOUT
        return None

    def since(self, time: float) -> float:
        """No clock runs from before we began to watch, or from before the job was last held."""
        return max(0.0, self._now - max(time, self._held_at))

    def _read_the_clocks(self, job: Job) -> None:
        self._now, live, since = job.now, job.live, self.since
        if job.is_held or self._held_at == -inf:
            self._held_at = job.now
        signs = [inf] if job.has_other_life else [rank.last_alive_at for rank in job.ranks]
        self._last_alive_at = min(job.now, max([self._last_alive_at, *signs]))
        self._longest_timeout = max([self._longest_timeout, *_timeouts(live)])
        steps = [rank.last_collective_at for rank in live if rank.last_collective_at is not None]
        self.quiet = since(self._last_alive_at)
        self.waited = since(min((rank.waits_since for rank in live), default=inf))
        self.since_collective = since(max(steps, default=inf))


def _timeouts(ranks: Sequence[JudgedRank]) -> Iterator[float]:
    for rank in ranks:
        if rendezvous := rank.rendezvous:
            yield rendezvous.timeout or _TORCHS_TIMEOUTS.get(rendezvous.backend, 0)
        yield from (group.timeout for group in (*rank.record.groups, rank.record.making) if group)


def _may_be_napping(job: Job) -> bool:
    """A rank that came before rank 0 listened may not have tried again yet.

    torch backs off: a nap lasts up to one and a half times the wait so far.
    """
    came = {rank.number: rank.waits_since for rank in job.live if _is_joining(rank)}
    if 0 not in came:
        return False
    nap = min(2 * (came[0] - min(came.values())), timings.LONGEST_BACK_OFF)
    return job.now - came[0] < nap + timings.BACK_OFF_SLACK


def _is_joining(rank: JudgedRank) -> bool:
    return rank.waits and bool(rank.rendezvous and not rank.rendezvous.is_done)


def contradiction(job: Job) -> EndReason | None:
    """Given that nothing works: why a call that some rank waits for can never finish."""
    ranks = {rank.number: rank for rank in job.ranks}
    runs_several_jobs = len(ranks) < len(job.ranks)
    if job.has_driver or runs_several_jobs or not job.is_whole or not job.live:
        return None
    if _cannot_meet(job):
        return EndReason.RENDEZVOUS
    records = {rank.number: rank.record for rank in job.live}
    for (backend, group), pending in pending_by_group(records).items():
        waited_for = {
            call: ranks[number].polls
            for number, calls in pending.items()
            for call in calls
            if _waits_for(ranks[number], call)
        }
        if not waited_for or not _is_ours_to_judge(backend, group, ranks, pending):
            continue
        if any(call in waited_for for call in find_clash(backend, group, pending).values()):
            return EndReason.CLASH
        gone = [ranks[number] for number in group.members() if ranks[number].has_left]
        awaited = [call for call, is_polled in waited_for.items() if not is_polled]
        if any(_has_not_issued(rank, call) for rank in gone for call in awaited):
            return EndReason.DEPARTURE
    return None


def _waits_for(rank: JudgedRank, call: Call) -> bool:
    """A call that was only posted is not waited for."""
    return rank.waits and (call.is_awaited or (rank.polls and call.was_polled))


Pending = dict[int, list[Call]]  # by rank, the oldest first


def pending_by_group(records: dict[int, Record]) -> dict[tuple[str, Group], Pending]:
    """The collectives, by backend and group. Sibling groups may share a name, but not members."""
    found: dict[tuple[str, Group], Pending] = defaultdict(lambda: defaultdict(list))
    for number, record in records.items():
        for call in record.pending:
            if not call.is_message:
                found[key_of(record, call)][number].append(call)
    return found


def key_of(record: Record, call: Call) -> tuple[str, Group]:
    return call.backend, Group(call.group, record.group_of(call).runs)


def _is_ours_to_judge(
    backend: str, group: Group, ranks: dict[int, JudgedRank], pending: Pending
) -> bool:
    """Every member is a rank of ours, and the script has not said that it will handle a timeout."""
    members = [ranks.get(number) for number in group.members()]
    meetings = {_meeting_of(member) for member in members}
    if None in meetings or len(meetings) != 1:
        return False
    as_made = (ranks[number].record.group_of(calls[0]) for number, calls in pending.items())
    return not any(each.is_foreign or _is_shortened(each.timeout, backend) for each in as_made)


def _meeting_of(rank: JudgedRank | None) -> object:
    """None unless it has joined under the number by which we know it."""
    if not rank or not (rendezvous := rank.rendezvous):
        return None
    return rendezvous.meeting if rendezvous.is_done and rendezvous.number == rank.number else None


def _is_shortened(timeout: float, backend: str) -> bool:
    return 0 < timeout < _TORCHS_TIMEOUTS.get(backend, inf)


def find_clash(backend: str, group: Group, pending: Pending) -> dict[int, Call]:
    """Each rank's call, where members have issued different ones under one sequence number."""
    if backend == "gloo":
        # Its numbers are the tags by which it pairs calls, and a root may have served some members.
        oldest = min(calls[0].sequence for calls in pending.values())
        pending = {n: calls for n, calls in pending.items() if calls[0].sequence == oldest}
    elif len(pending) < sum(1 for _ in group.members()):
        return {}
    # On NCCL a captured graph may offset one rank's numbers, so calls are paired by place as well.
    for calls in zip(*pending.values()):
        is_paired = len({call.sequence for call in calls}) == 1
        if not is_paired or not all(map(_stands_alone, calls, pending.values())):
            break
        if differ(calls):
            return dict(zip(pending, calls))
        if any(call.operation.endswith("coalesced") for call in calls):
            break  # It may stand for several of a peer's calls.
    return {}


def _stands_alone(call: Call, ranks_calls: Sequence[Call]) -> bool:
    """We know what it must pair with, and it is not one of several parts under one number."""
    return bool(call.family) and sum(each.sequence == call.sequence for each in ranks_calls) == 1


def differ(calls: Sequence[Call]) -> bool:
    terms = {call.terms for call in calls}
    may_be_uneven = all(call.operation in _TAKE_LISTS for call in calls)
    sizes = set() if may_be_uneven else {size for _, size in terms if size}
    return len({family for family, _ in terms}) > 1 or len(sizes) > 1


def _has_not_issued(rank: JudgedRank, call: Call) -> bool:
    """Of a rank that has left. It has told its count of calls, unless it died without a word."""
    count = rank.record.group_of(call).calls
    return call.needs_every_member if count is None else count < call.sequence


def _cannot_meet(job: Job) -> bool:
    """Every rank that we launched has exited or waits in our rendezvous, and they do not fit."""
    calls = [rank.rendezvous for rank in job.live if rank.rendezvous and _is_joining(rank)]
    if len(calls) < len(job.live) or len(job.ranks) != job.launched:
        return False
    if not all(call.is_ours and not _is_shortened(call.timeout, call.backend) for call in calls):
        return False
    disagree = len({(call.world, call.checks_calls) for call in calls}) > 1
    return disagree or len({call.number for call in calls}) < calls[0].world
