"""Explain a gloo rank that died of SIGABRT because the ranks' collectives did not match.

gloo aborts a rank that is sent more bytes than it expects, and that rank is often not the one at
fault. For example, if rank 2 passes a larger tensor to all_reduce than the others, it is a receiver
of its data that dies. failures.py and find_parting.py call this module.
"""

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
    """Return whether a native thread aborted a gloo rank while its main thread was in a call."""
    if rank.code != -signal.SIGABRT or rank.condition.uses_nccl:
        return False
    error = rank.error
    return bool(error and error.is_elsewhere and _call_of(error.stack))


def _call_of(stack: Stack) -> str:
    """Return the name of the distributed call that a stack is in, or "" if there is none."""
    if is_in_a_functional_collective(stack):
        return FUNCTIONAL
    return distributed_call(stack) or possible_wait(stack)


def _line_of(stack: Stack) -> tuple[str, int] | None:
    """Return the file and line of the innermost frame of the user's code, if there is one."""
    frame = innermost_user_frame(stack)
    return (frame.file, frame.line) if frame else None


def _has_gone_on(stack: Stack, aborted: Stack) -> bool:
    """Return whether the rank with `stack` is already past the call that aborted another rank.

    gloo pairs a broadcast only with a broadcast, and the sender does not wait for the receivers. So
    if a broadcast was aborted, a rank that is in any other call has moved on from it.
    """
    call = distributed_call(stack)
    may_broadcast = call.startswith("broadcast") or call == DDP
    return distributed_call(aborted) == "broadcast" and not may_broadcast


def explain(evidence: Evidence) -> Verdict | None:
    """Return a collective-mismatch verdict if gloo has aborted a rank, and otherwise None.

    The ranks are grouped by the line at which they failed or, if that is the same for all, by the
    shape of their tensor. The smallest groups are blamed.
    """
    aborted = list(filter(is_aborted_in_a_call, evidence.ranks))
    abort = aborted[0].error if aborted else None
    if not abort:
        return None
    errors = [(rank, rank.error) for rank in evidence.ranks if rank.error]
    by_line = defaultdict(list)
    by_shape = defaultdict(list)
    for rank, error in errors:
        by_line[_line_of(error.stack)].append(rank)
        if error.shape and _line_of(error.stack) == _line_of(abort.stack):
            by_shape[error.shape].append(rank)
    # An aborted rank cannot report its tensor's shape, but that is smaller than the shape of some
    # surviving rank. Assume the smallest if the survivors have several, and else leave it unknown.
    aborted_shape = min(by_shape, key=_element_count) if len(by_shape) > 1 else ""
    by_shape[aborted_shape] += aborted

    groups = by_line if len(by_line) > 1 else by_shape
    culprits = _smallest_groups(list(groups.values()), len(evidence.ranks))
    culprit_stacks = (
        error.stack
        for rank, error in errors
        if rank in culprits and not _has_gone_on(error.stack, abort.stack)
    )
    sides = tuple(
        Side(numbers(by_shape[shape]), _call_of(abort.stack), shape or None)
        for shape in sorted(by_shape, key=lambda shape: len(by_shape[shape]))
    )
    where = next(culprit_stacks, ())
    verdict = blame("collective-mismatch", culprits, where, abort.stack, sides=sides)
    return verdict._replace(detail=Detail.CALL_ABORTED, subjects=tuple(aborted))


def _smallest_groups(groups: list[list[Rank]], world: int) -> list[Rank]:
    """Return the ranks of the smallest groups, if several groups cover all `world` ranks.

    If some rank has reported nothing, the group that looks smallest may not be a minority.
    """
    if len(groups) < 2 or sum(map(len, groups)) != world:
        return []
    fewest = min(map(len, groups))
    return [rank for group in groups if len(group) == fewest for rank in group]


def sides_of(verdict: Verdict, evidence: Evidence) -> tuple[PartedSide, PartedSide]:
    """Return the ranks that failed at the aborted rank's line, and those at another line.

    The ranks have exited, so only the stacks of their errors can tell their calls apart. If no rank
    failed at another line, the two sides are the same.
    """
    errors = {rank.number: rank.error for rank in evidence.ranks if rank.error}
    ours = errors[verdict.subjects[0].number].stack
    others = (e.stack for e in errors.values() if e.type and not _has_gone_on(e.stack, ours))
    theirs = next((stack for stack in others if stack and _line_of(stack) != _line_of(ours)), ours)

    def side_at(stack: Stack) -> PartedSide:
        ranks = (n for n, error in errors.items() if _line_of(error.stack) == _line_of(stack))
        return PartedSide(tuple(ranks), CallSite(_call_of(stack), stack))

    return side_at(ours), side_at(theirs)


def _element_count(shape: str) -> int:
    """Return the number of elements of a tensor from the text of its shape: 12 for "[3, 4]"."""
    return math.prod(map(int, re.findall("[0-9]{1,18}", shape)))
