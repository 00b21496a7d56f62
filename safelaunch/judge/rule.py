"""The rule that decides when a hung job is ended. docs/verdicts.md describes it for users.

safelaunch ends a job within seconds when its ranks wait in a call that can never finish. It ends
any other stall once the job has shown no sign of life for --stall-timeout: 30 minutes, or the
longest group timeout of the job if that is longer. judge/life.py defines a sign of life.

A call can never finish if torch's own records, mainly the Flight Recorder, show one of three
things, which are called contradictions:

1. A clash: members of a group have issued different collectives under one sequence number. For
   example, call 7 is all_reduce on rank 0 and broadcast on rank 1.
2. A departure: the call needs a member that has exited or has left the group.
3. A rendezvous (init_process_group) that the launched ranks cannot fill, or disagree on.

Do not add to that list. If the rule ever ends a working job, make it narrower.

run/decider.py calls `Rule.consider` for every sample, with a `Job` from judge/inputs.py.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from ..base import timings
from ..model.calls import Call, Group, Record

_TORCH_DEFAULT_TIMEOUTS = {"nccl": 600.0, "gloo": 1800.0}  # seconds, by backend
# These operations take lists of tensors, whose sizes may differ between ranks.
_UNEVEN_OPERATIONS = ("all_gather", "reduce_scatter")


class EndReason(Enum):
    """Why the rule ends a job."""

    CLASH = auto()  # Members of a group have issued different calls under one sequence number.
    DEPARTURE = auto()  # A call needs a member that has exited, or has left the group.
    RENDEZVOUS = auto()  # The launched ranks cannot fill the rendezvous, or disagree on it.
    STALL_TIMEOUT = auto()  # The job has shown no sign of life for too long.
    PROGRESS_TIMEOUT = auto()  # A rank has waited too long for other ranks, even busy ones.
    STEP_TIMEOUT = auto()  # No rank has finished a collective for too long.


CONTRADICTIONS = (EndReason.CLASH, EndReason.DEPARTURE, EndReason.RENDEZVOUS)


class Limits(NamedTuple):
    """The user's timeouts, in seconds. inf means that a timeout is off."""

    stall: float | None = None  # --stall-timeout; None means `auto`
    progress: float = inf  # --progress-timeout
    step: float = inf  # --step-timeout


class Rendezvous(NamedTuple):
    """A rank's call of init_process_group."""

    number: int  # the rank number that it passed
    world: int  # the world size that it passed
    meeting: object  # a key that is equal for ranks that connect to the same endpoint
    is_ours: bool = True  # safelaunch chose the endpoint, so nobody outside the job can join.
    is_done: bool = True  # The call has returned.
    checks_calls: bool = False  # TORCH_DISTRIBUTED_DEBUG=DETAIL adds a group that all must join.
    backend: str = "gloo"
    timeout: float = 0  # seconds; 0 if the script gave none


class JudgedRank(NamedTuple):
    """What the rule knows of one rank.

    Times are on the same clock as `Job.now`. A time of inf means "now", whenever it is read.
    """

    number: int
    last_alive_at: float = inf  # when it last showed a sign of life
    waits_since: float = inf  # when it began to wait for other ranks; inf if it is not waiting
    # When it last finished a collective. None if it is in no group, or its calls are not counted.
    last_collective_at: float | None = None
    polls: bool = False  # It waits in a polling loop, and so may give up by itself.
    is_gone: bool = False  # Its process has exited.
    has_left: bool = False  # It has exited, or has destroyed its process group.
    rendezvous: Rendezvous | None = None  # None if it has not called init_process_group
    record: Record = Record()  # its process groups and pending calls

    @property
    def waits(self) -> bool:
        """Whether the rank is waiting for other ranks."""
        return self.waits_since != inf


class Job(NamedTuple):
    """Everything that the rule knows of a job at one moment."""

    now: float
    ranks: tuple[JudgedRank, ...]  # the ranks whose supervisors we hear from
    launched: int = 0  # how many ranks were launched; 0 if the script starts its own
    is_whole: bool = True  # `ranks` holds every rank of the job.
    # Processes that belong to no rank are working, or ranks that we cannot see may be.
    has_other_life: bool = False
    # The timeouts are on hold: the user has suspended the job or has it at a prompt, or no rank is
    # left.
    is_held: bool = False
    has_driver: bool = False  # A process above the ranks, such as a sweep, may still replace them.
    # How old the oldest sample may be, in seconds. A rank may have made progress since then.
    lag: float = 0

    @property
    def live(self) -> list[JudgedRank]:
        """The ranks that have not exited."""
        return [rank for rank in self.ranks if not rank.is_gone]


class Rule:
    """Keeps a job's three timers, in seconds, and says when the job is to be ended.

    New evidence can only reset a timer, and nothing ever shortens a timeout.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.quiet = 0.0  # since the last sign of life
        self.waited = 0.0  # the longest current wait of a rank for other ranks
        self.since_collective = 0.0  # since any rank finished a collective
        self._now = self._last_alive_at = self._held_at = -inf
        self._longest_timeout = 0.0

    @property
    def stall_limit(self) -> float:
        """The stall timeout in seconds, with `auto` resolved."""
        if self.limits.stall is not None:
            return self.limits.stall
        # Let torch's own timeout expire first, since the script may catch its error and continue.
        return max(timings.LEAST_AUTO_STALL_TIMEOUT, self._longest_timeout + timings.TORCH_RAISES)

    def consider(self, job: Job) -> EndReason | None:
        """Update the timers from a new sample. Return why the job is to be ended, or None."""
        self._update_timers(job)
        # Subtract the lag: a timeout counts only if it had expired when the oldest sample was
        # taken.
        quiet = self.quiet - job.lag
        if quiet >= timings.IDLE_BEFORE_PROVEN_DEADLOCK and (found := contradiction(job)):
            return found
        if quiet >= self.stall_limit and not _may_be_backing_off(job):
            return EndReason.STALL_TIMEOUT
        if self.waited - job.lag >= self.limits.progress:
            return EndReason.PROGRESS_TIMEOUT
        if self.since_collective - job.lag >= self.limits.step:
            return EndReason.STEP_TIMEOUT
        return None

    def since(self, time: float) -> float:
        """Return the seconds that have passed since `time`.

        Time before the first sample, or before the job was last on hold, does not count.
        """
        return max(0.0, self._now - max(time, self._held_at))

    def _update_timers(self, job: Job) -> None:
        """Recompute `quiet`, `waited` and `since_collective`, and the longest group timeout."""
        self._now = job.now
        live = job.live
        is_first_sample = self._held_at == -inf
        if job.is_held or is_first_sample:
            self._held_at = job.now
        signs = [inf] if job.has_other_life else [rank.last_alive_at for rank in job.ranks]
        self._last_alive_at = min(job.now, max([self._last_alive_at, *signs]))
        self._longest_timeout = max([self._longest_timeout, *_timeouts(live)])
        steps = [rank.last_collective_at for rank in live if rank.last_collective_at is not None]
        self.quiet = self.since(self._last_alive_at)
        self.waited = self.since(min((rank.waits_since for rank in live), default=inf))
        self.since_collective = self.since(max(steps, default=inf))


def _timeouts(ranks: Sequence[JudgedRank]) -> Iterator[float]:
    """Yield the timeout of each rank's rendezvous, and of each group that it has or is creating."""
    for rank in ranks:
        if rendezvous := rank.rendezvous:
            yield rendezvous.timeout or _TORCH_DEFAULT_TIMEOUTS.get(rendezvous.backend, 0)
        yield from (group.timeout for group in (*rank.record.groups, rank.record.making) if group)


def _may_be_backing_off(job: Job) -> bool:
    """Return whether a rank in the rendezvous may just be sleeping between attempts to connect.

    A rank that arrived before rank 0 was listening may not have retried yet. torch backs off, and
    each sleep lasts up to one and a half times the wait so far.
    """
    arrived_at = {rank.number: rank.waits_since for rank in job.live if _is_joining(rank)}
    if 0 not in arrived_at:
        return False
    back_off = min(2 * (arrived_at[0] - min(arrived_at.values())), timings.LONGEST_BACK_OFF)
    return job.now - arrived_at[0] < back_off + timings.BACK_OFF_SLACK


def _is_joining(rank: JudgedRank) -> bool:
    """Return whether a rank is waiting in init_process_group."""
    return rank.waits and bool(rank.rendezvous and not rank.rendezvous.is_done)


def contradiction(job: Job) -> EndReason | None:
    """Return why a call that some rank waits for can never finish, or None if it still may.

    The caller must have checked that the job shows no sign of life. Nothing is concluded unless we
    see every rank, no two ranks have the same number, and no driver can replace them.
    """
    ranks = {rank.number: rank for rank in job.ranks}
    runs_several_jobs = len(ranks) < len(job.ranks)
    if job.has_driver or runs_several_jobs or not job.is_whole or not job.live:
        return None
    if _cannot_meet(job):
        return EndReason.RENDEZVOUS
    records = {rank.number: rank.record for rank in job.live}
    for (backend, group), pending in pending_by_group(records).items():
        # Each call that is waited for, and whether its rank only polls it.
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
    """Return whether a rank is blocked on this call or is polling it.

    A call that was only posted, with `async_op=True`, does not count.
    """
    return rank.waits and (call.is_awaited or (rank.polls and call.was_polled))


Pending = dict[int, list[Call]]  # one group's pending collectives by rank number, oldest first


def pending_by_group(records: dict[int, Record]) -> dict[tuple[str, Group], Pending]:
    """Return the ranks' pending collectives by `key_of`. Sends and receives are left out."""
    found: dict[tuple[str, Group], Pending] = defaultdict(lambda: defaultdict(list))
    for number, record in records.items():
        for call in record.pending:
            if not call.is_message:
                found[key_of(record, call)][number].append(call)
    return found


def key_of(record: Record, call: Call) -> tuple[str, Group]:
    """Return the backend and group of a call, in a form that is equal on all the group's members.

    The members are part of the key, because sibling groups may have the same name.
    """
    return call.backend, Group(call.group, record.group_of(call).runs)


def _is_ours_to_judge(
    backend: str, group: Group, ranks: dict[int, JudgedRank], pending: Pending
) -> bool:
    """Return whether a contradiction in this group is grounds for ending the job.

    Every member must be one of our ranks, and all must have joined at the same rendezvous. The
    group must also have no shortened timeout, which suggests that the script will handle it.
    """
    members = [ranks.get(number) for number in group.members()]
    meetings = {_meeting_of(member) for member in members}
    if None in meetings or len(meetings) != 1:
        return False
    as_made = (ranks[number].record.group_of(calls[0]) for number, calls in pending.items())
    return not any(each.is_foreign or _is_shortened(each.timeout, backend) for each in as_made)


def _meeting_of(rank: JudgedRank | None) -> object:
    """Return the key of the rendezvous that a rank has completed.

    Return None if it has completed none, or has joined under a number other than ours for it.
    """
    if not rank or not (rendezvous := rank.rendezvous):
        return None
    return rendezvous.meeting if rendezvous.is_done and rendezvous.number == rank.number else None


def _is_shortened(timeout: float, backend: str) -> bool:
    """Return whether the script has set a timeout below torch's default for the backend."""
    return 0 < timeout < _TORCH_DEFAULT_TIMEOUTS.get(backend, inf)


def find_clash(backend: str, group: Group, pending: Pending) -> dict[int, Call]:
    """Return each rank's call at the first sequence number where the group's calls differ.

    The result is empty if the calls agree, or if we cannot be sure which calls pair up. On NCCL,
    every member must have a call pending.
    """
    if backend == "gloo":
        # gloo pairs calls by their sequence numbers. Some members may be past the oldest one, for
        # example if a root has already served them, so compare only those that are still at it.
        oldest = min(calls[0].sequence for calls in pending.values())
        pending = {n: calls for n, calls in pending.items() if calls[0].sequence == oldest}
    elif len(pending) < sum(1 for _ in group.members()):
        return {}
    # On NCCL, a captured CUDA graph may offset one rank's sequence numbers. So calls count as
    # paired only if they also have the same position in each rank's queue.
    for calls in zip(*pending.values()):
        is_paired = len({call.sequence for call in calls}) == 1
        if not is_paired or not all(map(_is_comparable, calls, pending.values())):
            break
        if differ(calls):
            return dict(zip(pending, calls))
        if any(call.operation.endswith("coalesced") for call in calls):
            break  # A coalesced call may pair with several calls of another rank.
    return {}


def _is_comparable(call: Call, ranks_calls: Sequence[Call]) -> bool:
    """Return whether a call can be compared one to one with the calls of other ranks.

    We must know which operations it can pair with, and it must not be one of several parts that
    share a sequence number.
    """
    return bool(call.family) and sum(each.sequence == call.sequence for each in ranks_calls) == 1


def differ(calls: Sequence[Call]) -> bool:
    """Return whether these calls cannot pair up, because their kinds or their sizes differ."""
    terms = {call.terms for call in calls}
    may_be_uneven = all(call.operation in _UNEVEN_OPERATIONS for call in calls)
    sizes = set() if may_be_uneven else {size for _, size in terms if size}
    return len({family for family, _ in terms}) > 1 or len(sizes) > 1


def _has_not_issued(rank: JudgedRank, call: Call) -> bool:
    """Return whether a rank that has left the group did so without issuing this call.

    A rank reports its count of calls as it leaves, unless it dies suddenly. Without that count, we
    conclude this only for a call that cannot finish without every member.
    """
    count = rank.record.group_of(call).calls
    return call.needs_every_member if count is None else count < call.sequence


def _cannot_meet(job: Job) -> bool:
    """Return whether the rendezvous can never complete.

    That is so if every launched rank has exited or waits in the rendezvous that we set up, and
    those that wait either disagree on its settings or are too few for its world size.
    """
    calls = [rank.rendezvous for rank in job.live if rank.rendezvous and _is_joining(rank)]
    if len(calls) < len(job.live) or len(job.ranks) != job.launched:
        return False
    if not all(call.is_ours and not _is_shortened(call.timeout, call.backend) for call in calls):
        return False
    disagree = len({(call.world, call.checks_calls) for call in calls}) > 1
    return disagree or len({call.number for call in calls}) < calls[0].world
