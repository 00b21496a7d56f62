"""Explain why ranks that wait in collectives, sends or receives do not get out of them.

There are three answers: the ranks' calls do not match (collective-mismatch), a rank that they need
has left (rank-left), or the calls match and the network or a GPU is stuck (transport-stuck).
stalls.py calls this after it has ruled out the other causes, and verdicts.py calls it directly when
judge/rule.py has proved a deadlock.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..base.iterables import grouped
from ..judge import rule
from ..model import SPINNING, WAITING, Call, Detail, Evidence, Rank, Verdict, numbers
from ..model.stacks import innermost_user_frame
from ..model.torch_calls import POINT_TO_POINT
from . import mismatch
from .blame import blame, blameless
from .mismatch import stable_stack
from .pending_calls import PendingCalls, group_id, has_left


def explain(evidence: Evidence) -> Verdict | None:
    """Return the verdict on the ranks that wait in calls, or None if no rank waits or spins."""
    pending = PendingCalls(evidence)
    waiting = [rank for rank in evidence.having(WAITING, SPINNING) if not has_left(rank)]
    if not waiting:
        return None
    if clash := pending.clash():
        return mismatch.verdict_on(evidence, [pending.ranks[number] for number in clash], clash)
    if stopped := list(filter(pending.has_a_stopped_gpu, waiting)):
        return blame("transport-stuck", stopped, detail=Detail.GPU_STOPPED)
    needed = [pending.ranks[number] for number in sorted(pending.awaited())]
    if left := list(filter(has_left, needed or evidence.ranks)):
        return ranks_left(left, waiting)
    oldest = {rank.number: call for rank in waiting if (call := rank.oldest_call)}
    if stuck := _in_a_matched_call(pending, waiting, oldest):
        call = oldest.get(stuck[0].number)
        detail = Detail.MESSAGES if call and call.is_message else None
        return blameless("transport-stuck", stuck, detail=detail)
    suspects = _out_of_step_in_new_group(waiting) or _at_the_end_of_the_waits(pending, waiting)
    return mismatch.verdict_on(evidence, suspects, oldest)


def _in_a_matched_call(
    pending: PendingCalls, waiting: list[Rank], oldest: dict[int, Call]
) -> list[Rank]:
    """Return the ranks that wait in a call in which every participant agrees and is present.

    Only the transport between them can be at fault. `oldest` has each rank's oldest pending call.
    """
    if not oldest:
        is_member_missing = any(_new_group_lacks_a_member(rank, pending) for rank in waiting)
        return waiting if _seem_to_be_in_one_call(waiting) and not is_member_missing else []
    # A rank that is creating a group is in no recorded call. A rank whose record is incomplete, as
    # when it holds the GIL, may be in any call.
    if any(rank.record.making or not rank.record.is_whole for rank in waiting):
        return []
    unblocked = [r for r in waiting if r.number in oldest and not any(pending.blockers(r))]

    def call_key(rank: Rank) -> object:
        call = oldest[rank.number]
        return call.group if call.is_message else (rule.key_of(rank.record, call), call.sequence)

    for ranks in grouped(unblocked, call_key).values():
        calls = [call for rank in ranks for call in rank.first_calls if not call.is_message]
        # NCCL's barrier is an all_reduce, so `differ` may not tell the two apart.
        only_some_are_barriers = len({call.label == "barrier" for call in calls}) > 1
        if not rule.differ(calls) and not only_some_are_barriers:
            return ranks
    return []


def _new_group_lacks_a_member(rank: Rank, pending: PendingCalls) -> bool:
    """Return whether a rank is creating a group that some member neither has nor is creating."""
    group = rank.record.making
    if not group:
        return False
    for number in group.members():
        if number in pending.ranks:
            record = pending.ranks[number].record
            known = [group_id(each) for each in (*record.groups, record.making) if each]
            if group_id(group) not in known:
                return True
    return False


def _out_of_step_in_new_group(waiting: Sequence[Rank]) -> list[Rank]:
    """Return the ranks that skipped a new_group() call, or those that made it if they are fewer.

    The result is empty if no rank is creating a group, or if no rank is behind.
    """
    # `made` counts a rank's calls to make a group, and `making` is the one that it is creating.
    most = max((rank.record.made for rank in waiting if rank.record.making), default=0)
    skipped_it = [rank for rank in waiting if rank.record.made < most]
    made_it = [rank for rank in waiting if rank.record.made >= most]
    return min(skipped_it, made_it, key=len)


def _seem_to_be_in_one_call(waiting: Sequence[Rank]) -> bool:
    """Return whether the ranks' stacks and call counts suggest that all are in one collective.

    This is for when no call is on record, as while a communicator is being set up.
    """
    calls = {rank.inside for rank in waiting}
    # A record `is_whole` if the Flight Recorder is on, so that no pending collective is left out.
    lines = {innermost_user_frame(stable_stack(r)) for r in waiting if not r.record.is_whole}
    counts = {(group_id(group), group.calls) for rank in waiting for group in rank.record.groups}
    counts_agree = len(counts) == len({group for group, _ in counts})
    are_messages = calls <= POINT_TO_POINT
    return len(calls) == 1 and len(lines) < 2 and counts_agree and not are_messages


def _at_the_end_of_the_waits(pending: PendingCalls, waiting: Sequence[Rank]) -> list[Rank]:
    """Return the ranks that the chains of waits lead to.

    Ranks that no remaining rank waits for are dropped, repeatedly. If rank 0 waits for rank 1, and
    ranks 1 and 2 wait for each other, the result is ranks 1 and 2.
    """
    blockers = {rank.number: list(pending.blockers(rank)) for rank in waiting}
    while True:
        # Ranks in one call share the same list object, so a large job has few distinct lists.
        distinct = {id(each): each for lists in blockers.values() for each in lists}
        awaited = blockers.keys() & {number for each in distinct.values() for number in each}
        if not awaited or len(awaited) == len(blockers):
            return [pending.ranks[number] for number in blockers]
        blockers = {number: lists for number, lists in blockers.items() if number in awaited}


def ranks_left(left: Sequence[Rank], waiting: Sequence[Rank]) -> Verdict:
    """Return the verdict that blames the ranks in `left` for leaving while others need them."""
    # `left_from` is where a rank began to exit, or was last seen before it was killed.
    return blame(
        "rank-left", left, left[0].condition.left_from, waiting[0].stack, waiting=numbers(waiting)
    )
