"""gloo aborts a rank that is sent more bytes than it expects. That rank is often innocent."""

from __future__ import annotations

from collections import defaultdict
from signal import SIGABRT

from ..model import Detail, Evidence, Rank, Side, Stack, Verdict, numbers, torch_calls
from . import stacks
from .blame import blame


def is_aborted_in_a_call(rank: Rank) -> bool:
    """By a native thread, while its main thread was in a collective."""
    condition, error = rank.condition, rank.condition.error
    if condition.code != -SIGABRT or not error or not error.is_elsewhere or condition.uses_nccl:
        return False
    return bool(error.stack and _call_of(error.stack))


def _call_of(stack: Stack) -> str:
    if torch_calls.is_in_a_functional_collective(stack):
        return torch_calls.FUNCTIONAL
    return torch_calls.distributed_call(stack) or torch_calls.possible_wait(stack)


def line_of(stack: Stack) -> object:
    return (frame := stacks.users_frame(stack)) and frame[:2]


def has_gone_on(stack: Stack, aborted: Stack) -> bool:
    """gloo pairs a broadcast only with a broadcast, whose sender does not wait for anybody."""
    call = torch_calls.distributed_call(stack)
    may_broadcast = call.startswith("broadcast") or call == torch_calls.DDP
    return torch_calls.distributed_call(aborted) == "broadcast" and not may_broadcast


def over_a_size(evidence: Evidence) -> Verdict | None:
    aborted = list(filter(is_aborted_in_a_call, evidence.ranks))
    if not aborted or not (error := aborted[0].condition.error):
        return None
    errors = [(rank, each) for rank in evidence.ranks if (each := rank.condition.error)]
    by_line: dict[object, list[Rank]] = defaultdict(list)
    by_shape: dict[str, list[Rank]] = defaultdict(list)
    for rank, each in errors:
        by_line[line_of(each.stack)].append(rank)
        if each.shape and line_of(each.stack) == line_of(error.stack):
            by_shape[each.shape].append(rank)
    # An aborted rank cannot tell its shape. It is smaller than that of some rank that lives.
    by_shape[min(by_shape, key=_elements) if len(by_shape) > 1 else ""] += aborted
    groups = sorted((by_line if len(by_line) > 1 else by_shape).values(), key=len)
    # With a rank that has told nothing, there may be no odd one out.
    is_known = sum(map(len, groups)) == len(evidence.ranks) and len(groups) > 1
    odd = [rank for ranks in groups if is_known and len(ranks) == len(groups[0]) for rank in ranks]
    shapes = sorted(by_shape.items(), key=lambda each: len(each[1]))
    sides = (Side(numbers(ranks), _call_of(error.stack), shape or None) for shape, ranks in shapes)
    theirs = (
        e.stack for rank, e in errors if rank in odd and not has_gone_on(e.stack, error.stack)
    )
    verdict = blame("collective-mismatch", odd, next(theirs, ()), error.stack)
    return verdict._replace(detail=Detail.CALL_ABORTED, subjects=tuple(aborted), sides=tuple(sides))


def _elements(shape: str) -> int:
    count = 1
    for size in filter(str.isdecimal, shape.strip("[]").split(", ")):
        count *= int(size[:18])
    return count
