"""Given that ranks' calls cannot pair up: which ranks strayed, and how the sides differ."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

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

# The field of a Call in which the sides differ. The operations alone may.
_DIFFERENCES = {
    None: "",
    Detail.CALL_SIZE: "size",
    Detail.CALL_GROUP: "group",
    Detail.CALL_SEQUENCE: "sequence",
}


def path_of(rank: Rank) -> Stack:
    """A polling loop is sampled now at one of its lines, and now at another."""
    return rank.stack[rank.inside == POLLING_LOOP :]


def call_of(rank: Rank) -> str:
    call = rank.oldest_call
    for peer in awaited_peer(rank):
        call = Call("gloo", "", 0, rank.inside, peer=peer)
    return call.label if call else rank.inside or "a collective"


def verdict_on(evidence: Evidence, suspects: Sequence[Rank], calls: dict[int, Call]) -> Verdict:
    culprits = _strays(evidence.live, suspects, calls)
    blamed = set(numbers(culprits))
    detail, sides = _sides(sorted(evidence.live, key=lambda rank: rank.number not in blamed), calls)
    # With no odd one out, a barrier is more often where a loop's end is awaited than the fault.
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
    """The ranks by their call, with no more detail than it takes to show that they differ."""

    def side_of(field: str, rank: Rank) -> tuple[str, Any]:
        call = calls.get(rank.number) or rank.oldest_call
        return call.label if call else call_of(rank), getattr(call, field, None)

    for detail, field in _DIFFERENCES.items():
        if len(sides := grouped(ranks, partial(side_of, field))) > 1:
            return detail, tuple(Side(numbers(alike), *key) for key, alike in sides.items())
    return None, (Side(numbers(ranks), call_of(ranks[0])),)


def _strays(live: Sequence[Rank], suspects: Sequence[Rank], calls: dict[int, Call]) -> list[Rank]:
    """The fewest that do alike; among equals, those on a line that only some ranks reach."""
    paths = cached_by_condition(lambda rank: hash(path_of(rank)))
    guarded = cached_by_condition(lambda rank: is_guarded(rank.stack))

    def doing(rank: Rank) -> tuple[str, int]:
        call = calls.get(rank.number)
        return call.terms if call else (rank.inside, 0)

    def group(rank: Rank) -> object:
        return (call := rank.oldest_call) and call.group

    alike = Counter(map(doing, suspects))
    of_a_kind = Counter(doing(rank)[0] for rank in suspects)
    on_path = Counter(map(paths, live))
    in_group = Counter(map(group, live))
    # Only one rank on each side is asked where it issued its call.
    behind_a_test = {doing(rank) for rank in suspects if is_guarded(rank.details.issued_at)}

    def oddness(rank: Rank) -> tuple[int, ...]:
        does = doing(rank)
        is_tested = guarded(rank) or does in behind_a_test
        return (
            of_a_kind[does[0]],
            alike[does],
            on_path[paths(rank)],
            not is_tested,
            in_group[group(rank)],
        )

    by_oddness = grouped(suspects, oddness)
    return by_oddness[min(by_oddness)]
