"""Build the verdict for ranks whose collectives do not match: who is at fault, and what differs.

collectives.py calls `verdict_on` once it has found that the calls cannot pair up. The minority is
blamed: if rank 2 is in broadcast and all the others are in all_reduce, rank 2 is the culprit. A
`Side` of the verdict is a group of ranks that are in the same call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial

from ..base.iterables import grouped
from ..model import (
    IDLE,
    Call,
    Detail,
    Evidence,
    Rank,
    Side,
    Stack,
    Verdict,
    cached_by_condition,
    numbers,
)
from ..model.torch_calls import POLLING_LOOP
from .blame import blame
from .blocks import is_guarded
from .pending_calls import awaited_peer

# What may tell the sides apart, in the order in which it is tried. None is the operation alone.
_DIFFERENCES = (None, Detail.CALL_SIZE, Detail.CALL_GROUP, Detail.CALL_SEQUENCE)


def stable_stack(rank: Rank) -> Stack:
    """Return a rank's stack in a form that does not change while the rank waits.

    A polling loop is sampled at a different line each time, so its innermost frame is dropped.
    """
    return rank.stack[1:] if rank.inside == POLLING_LOOP else rank.stack


def call_of(rank: Rank) -> str:
    """Return the name of the call that a rank waits in, such as "barrier" or "send to rank 1"."""
    call = rank.oldest_call
    if peers := awaited_peer(rank):
        # gloo records no sends or receives, so build a Call just for its label.
        call = Call("gloo", group="", sequence=0, operation=rank.inside, peer=peers[-1])
    if call:
        return call.label
    return rank.inside or "a collective"


def verdict_on(evidence: Evidence, suspects: Sequence[Rank], calls: dict[int, Call]) -> Verdict:
    """Return a collective-mismatch verdict that blames the odd ones out among `suspects`.

    `calls` has the call to compare for each rank number, where one is known.
    """
    culprits = _odd_ones_out(evidence.live, suspects, calls)
    blamed = set(numbers(culprits))
    detail, sides = _sides(sorted(evidence.live, key=lambda rank: rank.number not in blamed), calls)
    # If the culprits are in different calls, point at one that is not a barrier. A barrier is more
    # often where ranks wait after a loop than where the fault is.
    first = min(culprits, key=lambda rank: call_of(rank) == "barrier").condition
    return blame(
        "collective-mismatch",
        culprits,
        first.details.issued_at,
        first.stack,
        detail=detail,
        sides=sides,
        is_a_cycle=not evidence.having(IDLE),
    )


def _sides(ranks: Sequence[Rank], calls: dict[int, Call]) -> tuple[Detail | None, tuple[Side, ...]]:
    """Group the ranks by their calls, with no more detail than it takes to show a difference.

    Return which detail that took (None if the operations differ, or nothing does), and the sides.
    """

    def side_of(detail: Detail | None, rank: Rank) -> tuple[str, int | str | None]:
        call = calls.get(rank.number) or rank.oldest_call
        if not call:
            return call_of(rank), None
        return call.label, _value_of(call, detail)

    for detail in _DIFFERENCES:
        groups = grouped(ranks, partial(side_of, detail))
        if len(groups) > 1:
            sides = (Side(numbers(group), label, value) for (label, value), group in groups.items())
            return detail, tuple(sides)
    return None, (Side(numbers(ranks), call_of(ranks[0])),)


def _value_of(call: Call, detail: Detail | None) -> int | str | None:
    """Return the field of a call that `detail` refers to."""
    if detail is Detail.CALL_SIZE:
        return call.size
    if detail is Detail.CALL_GROUP:
        return call.group
    if detail is Detail.CALL_SEQUENCE:
        return call.sequence
    return None


def _odd_ones_out(
    live: Sequence[Rank], suspects: Sequence[Rank], calls: dict[int, Call]
) -> list[Rank]:
    """Return the suspects that have the least in common with the other ranks.

    Those are the ranks with the rarest kind of call. Ties are broken by the rarest size, then the
    rarest stack, then being inside a test of the rank, and last the rarest process group.
    """
    stack_key = cached_by_condition(lambda rank: hash(stable_stack(rank)))
    is_in_rank_test = cached_by_condition(lambda rank: is_guarded(rank.stack))

    def kind_and_size(rank: Rank) -> tuple[str, int]:
        call = calls.get(rank.number)
        return call.terms if call else (rank.inside, 0)

    def group_name(rank: Rank) -> str | None:
        call = rank.oldest_call
        return call.group if call else None

    count_by_call = Counter(map(kind_and_size, suspects))
    count_by_kind = Counter(kind for kind, _ in map(kind_and_size, suspects))
    count_by_stack = Counter(map(stack_key, live))
    count_by_group = Counter(map(group_name, live))
    # Not every rank is asked where it issued its call, so an answer counts for all in such a call.
    guarded_calls = {kind_and_size(rank) for rank in suspects if is_guarded(rank.details.issued_at)}

    def commonness(rank: Rank) -> tuple[int, ...]:
        kind, size = kind_and_size(rank)
        is_behind_a_test = is_in_rank_test(rank) or (kind, size) in guarded_calls
        return (
            count_by_kind[kind],
            count_by_call[kind, size],
            count_by_stack[stack_key(rank)],
            0 if is_behind_a_test else 1,
            count_by_group[group_name(rank)],
        )

    by_commonness = grouped(suspects, commonness)
    return by_commonness[min(by_commonness)]
