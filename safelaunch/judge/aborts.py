"""gloo aborts a rank that is sent more bytes than it expects. That rank is often innocent."""

from __future__ import annotations

from collections import defaultdict
from signal import SIGABRT

from ..model import Detail, Evidence, Rank, Side, Stack, Verdict, numbers
from . import stacks
from .blame import blame


def is_aborted_in_a_call(rank: Rank) -> bool:
    """By a native thread, while its main thread was in a collective."""
    condition, error = rank.condition, rank.condition.error
    if condition.code != -SIGABRT or not error or not error.is_elsewhere or condition.uses_nccl:
        return False
    return bool(stacks.distributed_call(error.stack))


def over_a_size(evidence: Evidence) -> Verdict | None:
    """The aborted ranks cannot tell their size. It is less than that of some rank that lives."""
    if not (aborted := list(filter(is_aborted_in_a_call, evidence.ranks))):
        return None
    error = aborted[0].condition.error
    assert error
    call, line = stacks.distributed_call(error.stack), _line(error.stack)
    by_shape: dict[str, list[Rank]] = defaultdict(list)
    for rank in evidence.ranks:
        theirs = rank.condition.error
        if theirs and theirs.shape and _line(theirs.stack) == line:
            by_shape[theirs.shape].append(rank)
    shapes = sorted(by_shape, key=_elements)
    by_shape[shapes[0] if len(shapes) > 1 else ""] += aborted
    sides = sorted(by_shape.items(), key=lambda each: len(each[1]))
    # With a rank that has not told its shape, there may be no odd one out.
    is_known = sum(map(len, by_shape.values())) == len(evidence.ranks) and len(sides) > 1
    odd = [r for _, ranks in sides if is_known and len(ranks) == len(sides[0][1]) for r in ranks]
    return blame("collective-mismatch", odd, error.stack)._replace(
        detail=Detail.CALL_ABORTED,
        subjects=tuple(aborted),
        sides=tuple(Side(numbers(ranks), call, shape or None) for shape, ranks in sides),
    )


def _line(stack: Stack) -> object:
    return (frame := stacks.users_frame(stack)) and frame[:2]


def _elements(shape: str) -> int:
    count = 1
    for size in filter(str.isdecimal, shape.strip("[]").split(", ")):
        count *= int(size[:18])
    return count
