"""Why ranks that wait in collectives do not get on."""

from __future__ import annotations

from collections.abc import Sequence

from ..base.iterables import grouped
from ..judge import rule
from ..model import SPINNING, WAITING, Call, Detail, Evidence, Rank, Verdict, numbers
from ..model.stacks import innermost_user_frame
from ..model.torch_calls import POINT_TO_POINT
from . import mismatch
from .blame import blame, blameless
from .mismatch import path_of
from .pending_calls import PendingCalls, has_left


def explain(evidence: Evidence) -> Verdict | None:
    calls_pending = PendingCalls(evidence)
    waiting = [rank for rank in evidence.having(WAITING, SPINNING) if not has_left(rank)]
    if not waiting:
        return None
    if clash := calls_pending.clash():
        return mismatch.verdict_on(
            evidence, [calls_pending.ranks[number] for number in clash], clash
        )
    if stopped := list(filter(calls_pending.has_a_stopped_gpu, waiting)):
        return blame("transport-stuck", stopped, detail=Detail.GPU_STOPPED)
    needed = [calls_pending.ranks[number] for number in sorted(calls_pending.awaited())]
    if left := list(filter(has_left, needed or evidence.ranks)):
        return ranks_left(left, waiting)
    oldest = {rank.number: call for rank in waiting if (call := rank.oldest_call)}
    if stuck := _in_one_call(calls_pending, waiting, oldest):
        call = oldest.get(stuck[0].number)
        return blameless(
            "transport-stuck", stuck, detail=Detail.MESSAGES if call and call.is_message else None
        )
    return mismatch.verdict_on(
        evidence, _forgetters(waiting) or _at_the_end(calls_pending, waiting), oldest
    )


def _in_one_call(
    calls_pending: PendingCalls, waiting: list[Rank], oldest: dict[int, Call]
) -> list[Rank]:
    """The ranks in a call that lacks nobody, so that only the path between them can be at fault."""
    if not oldest:
        are_apart = any(_lacks_a_maker(rank, calls_pending) for rank in waiting)
        return waiting if _look_alike(waiting) and not are_apart else []
    if any(rank.record.making or not rank.record.is_whole for rank in waiting):
        return []  # One that makes a group is in no call, and one that holds the GIL may be in any.
    ready = [r for r in waiting if r.number in oldest and not any(calls_pending.holders(r))]

    def call_in(rank: Rank) -> object:
        call = oldest[rank.number]
        return call.group if call.is_message else (rule.key_of(rank.record, call), call.sequence)

    for ranks in grouped(ready, call_in).values():
        calls = [call for rank in ranks for call in rank.first_calls if not call.is_message]
        if not rule.differ(calls) and len({call.label == "barrier" for call in calls}) < 2:
            return ranks
    return []


def _lacks_a_maker(rank: Rank, calls_pending: PendingCalls) -> bool:
    """It connects a group, and some member neither has that group nor is connecting it."""
    if not (group := rank.record.making):
        return False
    records = (calls_pending.ranks[n].record for n in group.members() if n in calls_pending.ranks)
    return any(group[:2] not in (g[:2] for g in (*r.groups, r.making) if g) for r in records)


def _forgetters(waiting: Sequence[Rank]) -> list[Rank]:
    """Those that have left out a group that others make; or its makers, if they are fewer."""
    most = max((rank.record.made for rank in waiting if rank.record.making), default=0)
    forgetters = [rank for rank in waiting if rank.record.made < most]
    makers = [rank for rank in waiting if rank.record.made >= most]
    return min(forgetters, makers, key=len)


def _look_alike(waiting: Sequence[Rank]) -> bool:
    """With no call on record, as while a communicator is set up: by their stacks and counters."""
    calls = {rank.inside for rank in waiting}
    lines = {innermost_user_frame(path_of(r)) for r in waiting if not r.record.is_whole}
    counts = {(group[:2], group.calls) for rank in waiting for group in rank.record.groups}
    are_level = len(counts) == len({group for group, _ in counts})
    are_messages = calls <= POINT_TO_POINT
    return len(calls) == 1 and len(lines) < 2 and are_level and not are_messages


def _at_the_end(calls_pending: PendingCalls, waiting: Sequence[Rank]) -> list[Rank]:
    """Where the waits lead: we drop, again and again, whoever holds up nobody that is left."""
    holders = {rank.number: list(calls_pending.holders(rank)) for rank in waiting}
    while True:
        lists = {id(each): each for its in holders.values() for each in its}  # Ranks share them.
        awaited = holders.keys() & {number for each in lists.values() for number in each}
        if len(awaited) in (0, len(holders)):
            return [calls_pending.ranks[number] for number in holders]
        holders = {number: its for number, its in holders.items() if number in awaited}


def ranks_left(left: Sequence[Rank], waiting: Sequence[Rank]) -> Verdict:
    return blame(
        "rank-left", left, left[0].condition.left_from, waiting[0].stack, waiting=numbers(waiting)
    )
