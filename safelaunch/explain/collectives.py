"""Why ranks that wait in collectives do not get on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..judge import rule
from ..model import SPINNING, WAITING, Call, Evidence, Rank, Verdict, numbers, torch_calls
from . import mismatch, stacks
from .blame import blame, blameless
from .ledger import Ledger, first_calls, has_left


def explain(evidence: Evidence) -> Verdict | None:
    ledger = Ledger(evidence)
    waiting = [rank for rank in evidence.having(WAITING, SPINNING) if not has_left(rank)]
    if not waiting:
        return None
    if clash := ledger.clash():
        return mismatch.verdict_on(evidence, [ledger.ranks[number] for number in clash], clash)
    absent = {number for key in ledger.pending for number in ledger.absent(key)}
    absent |= {call.peer for rank in waiting for call in rank.record.pending}
    needed = [ledger.ranks[number] for number in sorted(absent & ledger.ranks.keys())]
    left = [rank for rank in needed or evidence.ranks if has_left(rank)]
    if left := [rank for rank in left if rank not in waiting]:
        return ranks_left(left, waiting)
    oldest = {rank.number: call for rank in waiting if (call := mismatch.oldest_call(rank))}
    if stuck := _in_one_call(ledger, waiting, oldest):
        condition = stuck[0].condition
        return blameless("transport-stuck", stuck, condition.issued_at, condition.stack)
    unrecorded = [rank for rank in waiting if rank.number not in oldest]
    on_nccl = any(call.backend == "nccl" for call in oldest.values())
    suspects = (on_nccl and _in_a_cycle(ledger, waiting)) or (needed and needed + unrecorded)
    return mismatch.verdict_on(evidence, suspects or waiting, oldest)


def _in_one_call(ledger: Ledger, waiting: list[Rank], oldest: dict[int, Call]) -> list[Rank]:
    """The ranks in a call that lacks nobody, so that only the path between them can be at fault."""
    if not oldest:
        are_apart = any(_lacks_a_maker(rank, ledger) for rank in waiting)
        return waiting if _look_alike(waiting) and not are_apart else []
    if not all(rank.record.is_whole for rank in waiting):
        return []  # One that holds the GIL may be in any call.
    ready = [r for r in waiting if r.number in oldest and not any(ledger.holders(r))]
    by_call: dict[object, list[Rank]] = defaultdict(list)
    for rank in ready:
        call = oldest[rank.number]
        key = call.group if call.is_message else (rule.key_of(rank.record, call), call.sequence)
        by_call[key].append(rank)
    for ranks in by_call.values():
        calls = [call for rank in ranks for call in first_calls(rank) if not call.is_message]
        if not rule.differ(calls) and len({call.label == "barrier" for call in calls}) < 2:
            return ranks
    return []


def _lacks_a_maker(rank: Rank, ledger: Ledger) -> bool:
    """It connects a group, and some member neither has that group nor is connecting it."""
    if not (group := rank.record.making):
        return False
    records = (ledger.ranks[n].record for n in group.members() if n in ledger.ranks)
    return any(group[:2] not in (g[:2] for g in (*r.groups, r.making) if g) for r in records)


def _look_alike(waiting: Sequence[Rank]) -> bool:
    """With no call on record, as while a communicator is set up: by their stacks and counters."""
    calls = {rank.condition.inside for rank in waiting}
    lines = {stacks.users_frame(mismatch.path_of(r)) for r in waiting if not r.record.is_whole}
    counts = {(group[:2], group.calls) for rank in waiting for group in rank.record.groups}
    are_level = len(counts) == len({group for group, _ in counts})
    are_messages = calls <= torch_calls.POINT_TO_POINT
    return len(calls) == 1 and len(lines) < 2 and are_level and not are_messages


def _in_a_cycle(ledger: Ledger, waiting: Sequence[Rank]) -> list[Rank]:
    """Those that are left once we drop, again and again, whoever holds nobody up."""
    holders = {rank.number: list(ledger.holders(rank)) for rank in waiting}
    while True:
        lists = {id(each): each for its in holders.values() for each in its}  # Ranks share them.
        awaited = {number for each in lists.values() for number in each}
        if awaited >= holders.keys():
            return [ledger.ranks[number] for number in holders]
        holders = {number: its for number, its in holders.items() if number in awaited}


def ranks_left(left: Sequence[Rank], waiting: Sequence[Rank]) -> Verdict:
    verdict = blame("rank-left", left, left[0].condition.left_from, waiting[0].condition.stack)
    return verdict._replace(waiting=numbers(waiting))
