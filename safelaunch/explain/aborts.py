"""gloo aborts a rank that is sent more bytes than it expects. That rank is often innocent."""

from __future__ import annotations

import math
import re
import signal
from collections import defaultdict

from ..model import CallSite, Detail, Evidence, PartedSide, Rank, Side, Stack, Verdict, numbers
from ..model.stacks import innermost_user_frame
from ..model.torch_calls import (
    DDP,
    FUNCTIONAL,
    distributed_call,
    is_in_a_functional_collective,
    possible_wait,
)
from .blame import blame


def is_aborted_in_a_call(rank: Rank) -> bool:
    """By a native thread, while its main thread was in a collective."""
    error = rank.error if rank.code == -signal.SIGABRT and not rank.condition.uses_nccl else None
    return bool(error and error.is_elsewhere and _call_of(error.stack))


def _call_of(stack: Stack) -> str:
    if is_in_a_functional_collective(stack):
        return FUNCTIONAL
    return distributed_call(stack) or possible_wait(stack)


def _line_of(stack: Stack) -> object:
    return (frame := innermost_user_frame(stack)) and frame[:2]


def _has_gone_on(stack: Stack, aborted: Stack) -> bool:
    """gloo pairs a broadcast only with a broadcast, whose sender does not wait for anybody."""
    call = distributed_call(stack)
    may_broadcast = call.startswith("broadcast") or call == DDP
    return distributed_call(aborted) == "broadcast" and not may_broadcast


def over_a_size(evidence: Evidence) -> Verdict | None:
    aborted = list(filter(is_aborted_in_a_call, evidence.ranks))
    if not aborted or not (error := aborted[0].error):
        return None
    errors = [(rank, each) for rank in evidence.ranks if (each := rank.error)]
    by_line = defaultdict(list)
    by_shape = defaultdict(list)
    for rank, each in errors:
        by_line[_line_of(each.stack)].append(rank)
        if each.shape and _line_of(each.stack) == _line_of(error.stack):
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
        e.stack for rank, e in errors if rank in odd and not _has_gone_on(e.stack, error.stack)
    )
    verdict = blame("collective-mismatch", odd, next(theirs, ()), error.stack, sides=tuple(sides))
    return verdict._replace(detail=Detail.CALL_ABORTED, subjects=tuple(aborted))


def sides_of(verdict: Verdict, evidence: Evidence) -> tuple[PartedSide, PartedSide]:
    """The ranks are gone, so only the stacks at which they failed can tell their calls apart."""
    errors = {rank.number: error for rank in evidence.ranks if (error := rank.error)}
    ours = errors[verdict.subjects[0].number].stack
    others = (e.stack for e in errors.values() if e.type and not _has_gone_on(e.stack, ours))
    theirs = next((stack for stack in others if stack and _line_of(stack) != _line_of(ours)), ours)

    def branch(stack: Stack) -> PartedSide:
        alike = (n for n, error in errors.items() if _line_of(error.stack) == _line_of(stack))
        return PartedSide(tuple(alike), CallSite(_call_of(stack), stack))

    return branch(ours), branch(theirs)


def _elements(shape: str) -> int:
    return math.prod(map(int, re.findall("[0-9]{1,18}", shape)))
